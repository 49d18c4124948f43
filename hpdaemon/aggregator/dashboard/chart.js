// A metric over job-wide steps: one line for each generation, marked with restarts and stress rounds.

import { html, muted, svg, tone } from "./dom.js";
import { count, reading, words } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [600, 220, 62, 588, 20, 188];

function ticks(low, high, smallest = 0) {
  const rough = (high - low) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((factor) => factor * power >= rough) * power, smallest);
  const first = Math.ceil(low / step);
  return Array.from({ length: 7 }, (_, index) => (first + index) * step).filter((tick) => tick <= high);
}

/** The y range covers every mean and most of the spread over ranks. Covering one rank's spike would flatten the line. */
function range(points, fromZero) {
  const usual = (key, share) => points.map((point) => point[key]).sort((a, b) => a - b)[Math.floor((points.length - 1) * share)];
  const values = points.length ? [...points.map((point) => point.value), usual("min", 0.1), usual("max", 0.9)] : [0];
  const [low, high] = [Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values)];
  const margin = (high / 20 - low / 20) || Math.abs(high) / 20 || 1;
  return [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
}

/** For each generation, the step past which its work was thrown away. */
function keptUpTo(generations) {
  const limits = new Map();
  let limit = Infinity;
  for (const generation of [...generations].reverse()) {
    limits.set(generation.generation, limit);
    if (generation.to_step > generation.from_step) limit = Math.min(limit, generation.from_step);
  }
  return limits;
}

export function chart({ name, points, steps_per_point: stride }, generations, rounds) {
  const finite = points.filter((point) => typeof point.value === "number");
  if (!points.length) return html("p", {}, muted("No values yet."));
  const steps = [...points.map((point) => point.step), ...generations.map((each) => each.to_step)];
  const first = Math.min(...steps, ...generations.map((each) => each.from_step));
  const last = Math.max(...steps, first + 1);
  const [low, high] = range(finite, /_s$|_bytes$/.test(name));
  const x = (step) => (LEFT + ((step - first) / (last - first)) * (RIGHT - LEFT)).toFixed(1);
  const y = (value) => (BOTTOM - Math.min(Math.max((value - low) / (high - low), 0), 1) * (BOTTOM - TOP)).toFixed(1);
  const path = (some, key) => some.map((point) => `${x(point.step)},${y(point[key])}`).join(" ");

  const axes = [
    ticks(low, high).map((tick) => [
      svg("line", { class: "rule", x1: LEFT, x2: RIGHT, y1: y(tick), y2: y(tick) }),
      svg("text", { x: LEFT - 6, y: y(tick), dy: 4, "text-anchor": "end" }, reading(name, tick)),
    ]),
    ticks(first, last, 1).map((tick) => svg("text", { x: x(tick), y: HEIGHT - 4, "text-anchor": "middle" }, count(tick))),
  ];
  const lines = [...keptUpTo(generations)].reverse().map(([generation, limit]) => {
    const own = finite.filter((point) => point.generation === generation);
    const kept = own.filter((point) => point.step <= limit);
    const undone = own.slice(Math.max(kept.length - 1, 0));
    return [
      kept.length > 1 && svg("polygon", { class: "band", points: `${path(kept, "max")} ${path([...kept].reverse(), "min")}` }),
      undone.length > 1 && svg("polyline", { class: "undone", points: path(undone, "value") }),
      svg("polyline", { class: "line", points: path(kept, "value") }),
      finite.length <= 40 && kept.map((point) => svg("circle", { class: "dot", cx: x(point.step), cy: y(point.value), r: 2.5 })),
    ];
  });
  const ended = generations.filter((each, index) => each.cause || index < generations.length - 1);
  let labelled = -Infinity;
  const restarts = ended.map(({ generation, cause, to_step: step }) => {
    const text = words(cause ?? "restart");
    const room = Math.abs(x(step) - labelled) > 56;
    if (room) labelled = Number(x(step));
    return svg(
      "g",
      { class: "restart" },
      svg("title", {}, `Generation ${generation} ended at step ${count(step)}: ${text}`),
      svg("line", { x1: x(step), x2: x(step), y1: TOP - 4, y2: BOTTOM }),
      room && svg("text", { x: x(step), y: TOP - 8, "text-anchor": x(step) > RIGHT - 30 ? "end" : "middle" }, text),
    );
  });
  // Those that did not pass are drawn last and larger.
  const marks = [...rounds].sort((a, b) => (a.verdict !== "pass") - (b.verdict !== "pass"))
    .filter(({ step }) => step >= first && step <= last)
    .map(({ step, verdict }) => {
      const shape = verdict === "pass" ? "l3.5,7h-7z" : "l6,12h-12z";
      const title = svg("title", {}, `Stress round at step ${count(step)}: ${verdict}`);
      return svg("path", { class: `round ${tone(verdict)}`, d: `M${x(step)},${BOTTOM + 2}${shape}` }, title);
    });
  const crosses = points.filter((point) => point.non_finite).map((point) =>
    svg("text", { class: "non-finite", x: x(point.step), y: TOP + 10, "text-anchor": "middle" }, "×"));

  const cursor = svg("circle", { class: "dot", r: 4, visibility: "hidden" });
  const caption = html("figcaption", {}, stride > 1 ? `Each point covers ${count(stride)} steps.` : "");
  const pointermove = ({ clientX, currentTarget }) => {
    const box = currentTarget.getBoundingClientRect();
    const distance = (point) => Math.abs(x(point.step) - ((clientX - box.left) / box.width) * WIDTH);
    const near = points.reduce((best, point) => (distance(point) <= distance(best) ? point : best));
    const spread = near.min !== near.max ? ` (${reading(name, near.min)} to ${reading(name, near.max)})` : "";
    const nonFinite = near.non_finite ? `, ${count(near.non_finite)} NaN or infinite` : "";
    caption.textContent = `Step ${count(near.step)}, generation ${near.generation}: ${reading(name, near.value)}${spread}${nonFinite}`;
    const place = { cx: x(near.step), cy: y(typeof near.value === "number" ? near.value : high), visibility: "visible" };
    for (const [key, value] of Object.entries(place)) cursor.setAttribute(key, value);
  };
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${name} by step`, pointermove };
  return html("figure", {}, svg("svg", frame, axes, lines, restarts, marks, crosses, cursor), caption);
}

export function legend() {
  const key = (shape, text) => html("span", {}, svg("svg", { viewBox: "0 0 18 12", class: "key" }, shape), text);
  return html(
    "p",
    { class: "legend" },
    key([svg("rect", { class: "band", width: 18, height: 12 }), svg("path", { class: "line", d: "M0,6h18" })], "mean and range over ranks"),
    key(svg("path", { class: "undone", d: "M0,6h18" }), "steps not kept"),
    key(svg("g", { class: "restart" }, svg("line", { x1: 9, x2: 9, y1: 0, y2: 12 })), "incident or restart"),
    key(svg("path", { class: "round good", d: "M9,2l4,8h-8z" }), "stress round passed"),
    key(svg("path", { class: "round bad", d: "M9,0l6,12h-12z" }), "did not pass"),
    key(svg("text", { class: "non-finite", x: 4, y: 11 }, "×"), "NaN or infinite"),
  );
}
