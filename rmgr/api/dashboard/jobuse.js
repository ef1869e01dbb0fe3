// What a job has used, over time and against what it asked for.

import { get, path } from "./api.js";
import { aside } from "./aside.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { UNKNOWN, amount, count, plural } from "./format.js";
import { choice, jobLink, table } from "./parts.js";

const [REST_MS, ARRAY_REST_MS] = [5000, 30_000];
const SPREADS = [
  ["run_seconds", "Run time", "seconds"], ["cpu_use", "CPU use", "share"], ["peak_mem", "Peak memory", "bytes"],
  ["gpu_use", "GPU use", "share"], ["peak_gpu_mem", "Peak GPU memory", "bytes"],
];

function charts(series, attempt) {
  const starts = series.times.map(Date.parse);
  const [from, to] = [starts[0], starts.at(-1) + 1000 * series.step];
  // Each value holds for its whole step.
  const period = { from, to, step: series.step, spans: [], times: starts.flatMap((time) => [time, time + 1000 * series.step]), values: (name) => series[name].flatMap((value) => [value, value]) };
  const one = (name, title, unit, booked) =>
    series[name] && chart({ name, title, unit, showsPeak: true }, period, booked ? [{ kind: "booked", value: booked, queue: null }] : []);
  return h("div.charts", null,
    one("cpus", "CPUs busy", "number", attempt?.slots), one("mem", "Memory", "bytes", attempt?.mem),
    one("gpu_use", "GPU use", "share"), one("gpu_mem", "GPU memory", "bytes"));
}

function attemptTable(attempts) {
  const against = (used, booked, unit) => `${amount(used, unit)}${booked ? ` of ${amount(booked, unit)}` : ""}`;
  const hasGpus = attempts.some(({ gpus }) => gpus !== 0);
  return table("Attempts", [
    ["Attempt", ({ attempt }) => String(attempt)],
    ["Ran", (row) => against(row.run_seconds, row.time_limit, "seconds")],
    ["CPU use", (row) => (row.cpu_use === null ? UNKNOWN : `${amount(row.cpu_use, "share")} of ${plural(row.slots, "slot")}`)],
    ["Peak memory", (row) => against(row.peak_mem, row.mem, "bytes")],
    hasGpus && ["GPU use", (row) => amount(row.gpu_use, "share")],
    hasGpus && ["Peak GPU memory", (row) => amount(row.peak_gpu_mem, "bytes")],
    ["End", ({ end_text }) => end_text ?? "under way", "wide"],
  ], attempts, ({ attempt }) => attempt);
}

function elementTable(elements) {
  const figure = (which) => ([name, , unit]) => amount(elements[name][which], unit);
  return [
    table("Elements", [
      ["Figure", ([, title]) => title, "lead"],
      ["Least", figure("min"), "number"], ["Median", figure("median"), "number"], ["Most", figure("max"), "number"],
      ["Most in", ([name]) => jobLink(elements[name].max_job)],
    ], SPREADS.filter(([name]) => elements[name]), ([name]) => name),
    h("p.muted", null, `From ${count(elements.counted)} of ${plural(elements.total, "element")}: those that have ended.`),
  ];
}

export async function usePanel(job, page) {
  if (!job.started_at && !job.attempt) return null;
  const { attempt } = page.query;
  const restMs = job.counts || job.finished ? ARRAY_REST_MS : REST_MS;
  const [stats, note] = await aside(page, `stats ${attempt} ${job.state}`, () => get(path`jobs/${job.id}/stats`, { attempt }), restMs);
  const { series, attempts = [], elements, suggestions = [], notes = [] } = stats ?? {};
  if (stats && !attempts.length && !elements?.counted) return null;
  const shown = attempt ?? String(attempts.at(-1)?.attempt);
  return h("section.panel", { id: "use" },
    h("div.between.caption", null, h("h2", null, "Use"),
      attempts.length > 1 && choice({ "aria-label": "Attempt", value: shown, onchange: ({ target }) => page.go({ attempt: target.value }) },
        attempts.map(({ attempt }) => [String(attempt), `Attempt ${attempt}`]))),
    note,
    series?.times.length > 0
      ? charts(series, attempts.find((each) => each.attempt === series.attempt))
      : attempts.length > 0 && h("p.muted", null, "This attempt has no figures over time: it is too short, or its host has given none."),
    attempts.length > 0 && attemptTable(attempts),
    elements && elementTable(elements),
    suggestions.length > 0 && [h("h3", null, "Next time"),
      h("ul.reasons", null, suggestions.map(({ option, text }) => h("li", null, h("code", null, option), ": ", text)))],
    notes.map((text) => h("p.muted", null, text)));
}
