// Stored events, newest first. The filters and the page are in the URL.

import { get } from "./api.js";
import { address, badge, html, jobLink, link, muted, nodeLink, part } from "./dom.js";
import { clock } from "./format.js";

const PAGE = 100;
const ENVELOPE = ["v", "ts", "event", "level", "job", "node", "generation", "rank", "step"];
const FILTERS = ["job", "node", "rank", "event"];
const LEVELS = { "": "any level", info: "info and up", warning: "warning and up", error: "error and up" };
const SINCE = { "": "any time", 600: "last 10 minutes", 3600: "last hour", 86400: "last day" };

const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Names and values. Text of many lines, such as a traceback or a rank's stack, keeps its shape. */
export function fields(values) {
  const multiline = (value) => JSON.stringify(value).includes("\\n");
  const shown = (value) => {
    if (typeof value === "string") return value.includes("\n") ? html("pre", {}, value) : value;
    const nested = Array.isArray(value) ? multiline(value) : typeof value === "object" && Object.keys(value).length > 0;
    return nested ? fields(value) : text(value);
  };
  const entries = Object.entries(values).filter(([, value]) => value != null);
  return html("dl", {}, entries.map(([name, value]) => [html("dt", {}, name), html("dd", {}, shown(value))]));
}

function oneLine(event) {
  if (typeof event.summary === "string" && !("logger" in event)) return event.summary;
  const own = Object.entries(event).filter(([name, value]) => !ENVELOPE.includes(name) && value != null);
  return own.map(([name, value]) => `${name}=${text(value)}`).join(" ").slice(0, 300);
}

/** Returns a function that lists events, and keeps open the rows that someone has opened. */
export function eventList() {
  const opened = new Set();
  const row = (event) => {
    const key = JSON.stringify([event.ts, event.node, event.rank, event.event]);
    const toggle = ({ target }) => {
      opened[target.open ? "add" : "delete"](key);
      if (target.open && target.children.length === 1) target.append(html("div", { class: "detail" }, fields(event)));
    };
    return html("details", { class: "event", open: opened.has(key), toggle },
      html("summary", {}, muted(clock(event.ts)), html("span", {}, badge(event.level)), html("span", {}, jobLink(event.job)),
        html("span", {}, nodeLink(event.node)), muted(event.rank != null && `rank ${event.rank}`),
        html("span", {}, html("strong", {}, event.event), " ", oneLine(event))));
  };
  return (events) => events.map(row);
}

function filterForm(parameters) {
  const choice = (name, options) => html("select", { name, "aria-label": name },
    Object.entries(options).sort(([a], [b]) => Boolean(a) - Boolean(b))
      .map(([value, label]) => html("option", { value, selected: value === (parameters[name] ?? "") }, label)));
  const apply = (event) => {
    event.preventDefault();
    const given = [...new FormData(event.currentTarget)].map(([name, value]) => [name, value.trim()]);
    location.hash = address("events", Object.fromEntries(given));
  };
  return html("form", { class: "filters", submit: apply },
    FILTERS.map((name) => html("input", { name, placeholder: name, "aria-label": name, value: parameters[name], pattern: name === "rank" && "\\d{1,9}" })),
    choice("level", LEVELS), choice("last", SINCE), html("button", {}, "Filter"), link("events", {}, "Clear"));
}

export function eventsView(parameters) {
  const { job, node, rank, event, level, last, cursor } = parameters;
  const results = part();
  const list = eventList();
  const filtered = [job, node, rank, event, level, last].some(Boolean);
  const nothing = filtered ? "No event matches these filters." : "No events yet. They appear once a node has HPD_MQTT_URL set.";

  async function refresh() {
    const since = last > 0 && last < 1e9 ? new Date(Date.now() - last * 1000).toISOString() : null;
    const page = await get("events", { job, node, rank, event, level, since, cursor, metrics: event === "metrics", order: "newest", limit: PAGE });
    results.show(page.events, (events) => [
      events.length ? list(events) : html("p", {}, muted(nothing)),
      html("p", { class: "chips" },
        cursor && link("events", { ...parameters, cursor: null }, "Newest"),
        page.next && link("events", { ...parameters, cursor: page.next }, "Older"),
        event !== "metrics" && muted("Metrics are left out unless you filter by the event name metrics.")),
    ]);
  }
  return { title: "Events", element: html("section", { class: "card" }, filterForm(parameters), results), refresh };
}
