// One figure over time, with its thresholds and the spans in which jobs were suspended.

import { h } from "./dom.js";
import { INDEX_TITLES, amount, clock, day, moment, plural, words } from "./format.js";
import { hideTip, showTip } from "./parts.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 150, 46, 394, 10, 128];
const MOST_TICKS = 5;
const TICK_SECONDS = [5, 10, 30, 60, 120, 300, 900, 1800, 3600, 10_800, 21_600, 43_200];
const MOST_IN_A_TIP = 5;

/** The least round number that is not under `value`. */
function roundUp(value, unit) {
  if (value <= 0) return 0;
  if (unit === "bytes") return 2 ** Math.ceil(Math.log2(value));
  if (unit === "seconds") return [60, 120, 600, 1200, 3600, 7200, 21600, 43200].find((s) => s >= value) ?? Math.ceil(value / 86400) * 86400;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((factor) => power * factor >= value);
}

/** Runs of known values, as [time, value]; a gap in the samples breaks the line too. */
function runs(times, values, step) {
  const found = [];
  values.forEach((value, i) => {
    if (value === null) return;
    if (i === 0 || values[i - 1] === null || times[i] - times[i - 1] > 3000 * step) found.push([]);
    found.at(-1).push([times[i], value]);
  });
  return found;
}

function merged(spans) {
  const found = [];
  for (const { since, until } of spans) {
    if (found.length && since <= found.at(-1).until) found.at(-1).until = Math.max(found.at(-1).until, until);
    else found.push({ since, until });
  }
  return found;
}

/** The part of a history from `minutes` ago, with times as numbers. */
export function timeline(history, minutes) {
  const all = history.times.map(Date.parse);
  const to = all.at(-1);
  const from = to - minutes * 60_000;
  const first = all.findIndex((time) => time >= from);
  const spans = history.suspensions
    .map((span) => ({ ...span, since: Math.max(Date.parse(span.since), from), until: span.until ? Date.parse(span.until) : to }))
    .filter((span) => span.until >= from);
  return { from, to, spans, step: history.step, times: all.slice(first), values: (name) => history.load[name].slice(first) };
}

export const hatching = () =>
  h("svg.unseen", { "aria-hidden": "true" }, h("defs", null,
    h("pattern", { id: "hatch", width: 5, height: 5, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
      h("rect", { width: 5, height: 5 }), h("line", { y2: 5 }))));

export function chart(index, { from, to, times, spans, step, values: valuesOf }, thresholds) {
  const values = valuesOf(index.name);
  const known = values.filter((value) => value !== null);
  const extent = [...known, ...thresholds.map(({ value }) => value)];
  const high = index.unit === "share" ? Math.max(1, ...extent) : roundUp(Math.max(0, ...extent), index.unit) || (index.unit === "bytes" ? 2 ** 20 : 1);
  const low = -roundUp(-Math.min(0, ...extent), index.unit) || 0;
  const x = (time) => Number((LEFT + ((time - from) / (to - from)) * (RIGHT - LEFT)).toFixed(1));
  const y = (value) => Number((BOTTOM - ((value - low) / (high - low)) * (BOTTOM - TOP)).toFixed(1));
  const text = (value) => amount(value, index.unit);
  const across = (value, kind) => h("line", { class: kind, x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) });

  const least = (to - from) / MOST_TICKS / 1000;
  const every = 1000 * (TICK_SECONDS.find((seconds) => seconds >= least) ?? 86_400 * Math.ceil(least / 86_400));
  const zone = new Date(from).getTimezoneOffset() * 60_000;
  const ticks = Array.from({ length: MOST_TICKS }, (_, i) => (Math.ceil((from - zone) / every) + i) * every + zone).filter((time) => x(time) < RIGHT - 18);
  const tickText = (time) => (every >= 86_400_000 ? day(time) : clock(time, every < 60_000));
  const lines = runs(times, values, step).map((run) => {
    const points = run.map(([time, value]) => `${x(time)},${y(value)}`).join("L");
    return [h("path.area", { d: `M${x(run[0][0])},${y(0)}L${points}V${y(0)}Z` }), h("path.line", { d: `M${points}h0.1` })];
  });

  function describe({ currentTarget, clientX }) {
    const box = currentTarget.getBoundingClientRect();
    const time = from + ((((clientX - box.left) * WIDTH) / box.width - LEFT) / (RIGHT - LEFT)) * (to - from);
    const at = times.findIndex((sampled) => sampled >= time);
    if (at < 0 || time < times[0]) return hideTip();
    const still = spans.filter(({ since, until }) => since <= time && time <= until);
    const why = ({ reasons, changes }) => words(changes.findLast((change) => Date.parse(change.at) <= time)?.reasons ?? reasons);
    showTip(clientX, box.top, `${moment(times[at])}  ${text(values[at])}`,
      still.slice(0, MOST_IN_A_TIP).map((span) => h("div", null, `job ${span.job}: ${why(span) || "suspended"}`)),
      still.length > MOST_IN_A_TIP && h("div", null, `and ${still.length - MOST_IN_A_TIP} more`));
  }

  const title = index.title ?? INDEX_TITLES.get(index.name) ?? index.name;
  const range = known.length ? `from ${text(Math.min(...known))} to ${text(Math.max(...known))}` : "unknown";
  return h("figure.chart", { key: index.name, "data-index": index.name },
    h("figcaption.between", null,
      h("span", null, title, " ", !index.title && title !== index.name && h("code.muted", null, index.name)),
      h("b", null, index.showsPeak && known.length ? [h("span.muted", null, "peak "), text(Math.max(...known))] : text(values.at(-1)))),
    h("svg", {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}: ${range}${spans.length ? `; ${plural(spans.length, "suspension")}` : ""}`,
      onpointermove: describe, onpointerleave: hideTip,
    },
      merged(spans).map(({ since, until }) =>
        h("rect.span", { x: x(since), width: Math.max(x(until) - x(since), 2), y: TOP, height: BOTTOM - TOP })),
      [low, (low + high) / 2, high].map((value) => [
        across(value, "grid"), h("text", { x: LEFT - 6, y: y(value) + 3.5, "text-anchor": "end" }, text(value))]),
      ticks.map((time) => h("text", { x: x(time), y: HEIGHT - 6, "text-anchor": "middle" }, tickText(time))),
      lines,
      thresholds.map(({ kind, value }) => across(value, kind))),
    h("p.keys", null, thresholds.map(({ kind, value, queue }) =>
      h("span", null, h("i.key", { class: kind }), `${kind} ${text(value)}`, queue !== null && ` in ${queue}`))));
}
