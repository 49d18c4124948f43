// Picks the view that the URL names, and refreshes it while the tab is visible.

import { ApiError, token } from "./api.js";
import { card, html, link } from "./dom.js";
import { eventsView } from "./events.js";
import { fleetView } from "./fleet.js";
import { age, clock } from "./format.js";
import { jobView } from "./job.js";
import { nodeView } from "./node.js";

const REFRESH_MS = 2000;
const VIEWS = new Map([["", fleetView], ["job", jobView], ["node", nodeView], ["events", eventsView]]);

const main = document.querySelector("main");
const stale = document.querySelector("#stale");
const updated = document.querySelector("#updated");
let current;
let timer;
let lastSuccess;

function show(element) {
  if (main.firstChild !== element) main.replaceChildren(element);
}

const errorCard = (sentence) => card("Nothing to show", html("p", {}, sentence, " ", link("", {}, "See the fleet.")));

function askForToken() {
  const pattern = "[ -~]+";
  const field = html("input", { type: "password", required: true, pattern, "aria-label": "Token" });
  const submit = (event) => {
    event.preventDefault();
    token.set(field.value.trim());
    open();
  };
  const hint = token.get() ? "That token was refused." : "It is the aggregator's HPD_HTTP_TOKEN.";
  const form = html("form", { submit }, field, html("button", {}, "Open"));
  show(card("This aggregator needs its token", html("p", {}, hint), form));
  field.focus();
}

async function refresh(view) {
  try {
    await view.refresh();
    if (view !== current) return;
    show(view.element);
    lastSuccess = new Date().toISOString();
    stale.hidden = true;
    updated.textContent = `Live, ${clock(lastSuccess)}`;
  } catch (error) {
    if (view !== current) return;
    updated.textContent = "";
    if (error instanceof ApiError) {
      stale.hidden = true;
      if (error.status === 401) return askForToken();
      show(errorCard(error.message));
    } else {
      console.warn(error);
      const shown = lastSuccess ? ` What you see is from ${clock(lastSuccess)}.` : "";
      stale.textContent = `The aggregator does not answer.${shown} Trying again.`;
      stale.hidden = false;
    }
  }
  for (const time of document.querySelectorAll("time.ago")) time.textContent = age(time.dateTime);
  schedule(view);
}

function schedule(view) {
  timer = setTimeout(() => (document.hidden ? schedule(view) : refresh(view)), REFRESH_MS);
}

function open() {
  clearTimeout(timer);
  const [, name, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#/${name}` ? "page" : null;
  const moved = current?.name !== name;
  current = VIEWS.get(name)?.(Object.fromEntries(new URLSearchParams(search)));
  if (!current) return show(errorCard("There is no such page."));
  current.name = name;
  document.title = `${current.title} · hpdaemon`;
  if (moved) scrollTo(0, 0);
  refresh(current);
}

addEventListener("hashchange", open);
open();
