// What users and projects have used and left idle, and their limits.

import { getAll, getPages } from "./api.js";
import { aside } from "./aside.js";
import { h } from "./dom.js";
import { UNKNOWN, amount, count, hours, plural, size } from "./format.js";
import { bar, choice, cut, empty, field, meter, panel, stat, table } from "./parts.js";

const GROUPINGS = [["user", "User"], ["project", "Project"], ["project,user", "Project and user"], ["queue", "Queue"], ["host", "Host"]];
const PERIODS = [["1", "Last 24 hours"], ["7", "Last 7 days"], ["30", "Last 30 days"], ["365", "Last year"]];
const ORDERS = [["", "Most used"], ["idle", "Most left idle"]];
const RESOURCES = [["cpu", "CPU"], ["mem", "Memory"], ["gpu", "GPU"]];
const LIMITED = { running: "running jobs", pending: "pending jobs", slots: "slots", mem: "memory", time: "time", gpus: "GPUs" };
const MOST_ROWS = 200;
// Each fetch reads every attempt of the period.
const REST_MS = 60_000;

const sum = (rows, value) => rows.reduce((total, row) => total + value(row), 0);
const idle = ({ waste }, resource) => (waste[resource] ? waste[resource].booked - waste[resource].used : 0);
const titled = (word) => word[0].toUpperCase() + word.slice(1);

function gpuHours({ gpu_seconds, gpus_unknown }) {
  return gpu_seconds === null ? "unknown" : `${gpus_unknown ? "≥ " : ""}${hours(gpu_seconds)}`;
}

function usedShare(row, resource) {
  const sums = row.waste[resource];
  if (sums?.booked) return meter(sums.used, sums.booked, amount(sums.used / sums.booked, "share"));
  return h("span.muted", null, resource === "gpu" && row.gpu_seconds !== 0 ? "unknown" : UNKNOWN);
}

function totals(rows) {
  const gpu = { gpu_seconds: sum(rows, (row) => row.gpu_seconds ?? 0), gpus_unknown: sum(rows, (row) => row.gpus_unknown) };
  if (gpu.gpus_unknown && !gpu.gpu_seconds) gpu.gpu_seconds = null;
  const wasted = (title, resource) => {
    const [booked, unused] = [sum(rows, ({ waste }) => waste[resource]?.booked ?? 0), sum(rows, (row) => idle(row, resource))];
    return booked > 0 && stat(title, hours(unused), `of ${hours(booked)} measured`, bar(unused, booked));
  };
  return h("div.stats", null,
    stat("Slot hours", hours(sum(rows, (row) => row.slot_seconds)), ""), wasted("Slot hours left idle", "cpu"),
    stat("GPU hours", gpuHours(gpu), ""), wasted("GPU hours left idle", "gpu"));
}

function report({ items, damaged }, groups, order) {
  if (!items.length) return empty("No attempt ended in this period.");
  const keys = order ? (row) => [idle(row, "gpu"), idle(row, "cpu")] : (row) => [row.gpu_seconds ?? 0, row.slot_seconds];
  const rows = items.toSorted((a, b) => keys(b)[0] - keys(a)[0] || keys(b)[1] - keys(a)[1]);
  return [
    table("Usage", [
      ...groups.map((name) => [titled(name), ({ group }) => (group[name] ? cut(group[name]) : h("span.muted", null, `no ${name}`)), "lead"]),
      ["Attempts", ({ attempts }) => count(attempts), "number"],
      ["Failed", ({ failed }) => count(failed), "number"],
      ["Slot hours", (row) => hours(row.slot_seconds), "number"],
      ["GPU hours", gpuHours, "number"],
      ...RESOURCES.map(([resource, title]) => [`${title} used`, (row) => usedShare(row, resource)]),
    ], rows.slice(0, MOST_ROWS), ({ group }) => JSON.stringify(group)),
    h("p.muted", null,
      "Of attempts that have ended. “Used” is the share of what was booked, among those that were measured; memory counts at its peak. ",
      rows.length > MOST_ROWS && [`These are the first ${MOST_ROWS} of ${count(rows.length)} rows; `, h("code", null, "rmgr usage"), " prints them all. "],
      damaged > 0 && `${plural(damaged, "damaged record")} could not be counted.`),
  ];
}

function limitTable(limits) {
  const text = ({ what }, value) => amount(value, { mem: "bytes", time: "seconds" }[what] ?? "count");
  const rows = limits.toSorted((a, b) => b.used / (b.limit || 1) - a.used / (a.limit || 1));
  return [
    table("Limits", [
      ["Of", ({ scope, name, user }) => `${scope} ${name}${user ? `, for ${user}` : ""}`, "lead"],
      ["On", ({ what }) => LIMITED[what] ?? what],
      ["In use", (row) => meter(row.used, row.limit, `${text(row, row.used)} of ${text(row, row.limit)}`)],
      ["Setting", ({ setting }) => h("code", null, setting), "wide"],
    ], rows.slice(0, MOST_ROWS)),
    rows.length > MOST_ROWS && h("p.muted", null, `The ${MOST_ROWS} fullest of ${count(rows.length)}.`),
  ];
}

function projectTable(projects) {
  return table("Projects", [
    ["Project", ({ name, description }) => [name, description && h("div.muted", null, description)], "lead wraps"],
    ["Share", ({ share }) => amount(share), "number"],
    ["Running", ({ running }) => count(running), "number"],
    ["Pending", ({ pending }) => count(pending), "number"],
    ["Slots", ({ slots }) => count(slots), "number"],
    ["Memory", ({ mem }) => size(mem), "number"],
    ["GPUs", ({ gpus }) => count(gpus), "number"],
    ["Members", ({ members }) => members.join(", "), "wide"],
  ], projects, ({ name }) => name);
}

export async function usagePage(page) {
  const { cluster, query, go } = page;
  const chosen = (name, options, usual) => (options.some(([value]) => value === query[name]) ? query[name] : usual);
  const [by, days, order] = [chosen("by", GROUPINGS, "user"), chosen("days", PERIODS, "30"), chosen("order", ORDERS, "")];
  const since = new Date(Date.parse(cluster.now) - days * 86_400_000).toISOString();
  const [[usage, note], yours, everyones, projects] = await Promise.all([
    aside(page, `usage ${by} ${days}`, () => getPages("usage", { by, since }), REST_MS),
    getAll("limits"),
    getAll("limits", { user: "*" }),
    cluster.projects.length ? getAll("projects") : [],
  ]);
  const limits = [...new Map([...yours, ...everyones].map((row) => [[row.scope, row.name, row.user, row.what].join(" "), row])).values()];
  const pick = (label, name, value, options) => field(label, choice({ name, value, onchange: ({ target }) => go({ [name]: target.value }) }, options));
  return [
    h("div.heading", null, h("h1", null, "Usage"),
      h("div.controls", null, pick("By", "by", by, GROUPINGS), pick("Period", "days", days, PERIODS), pick("First", "order", order, ORDERS))),
    usage?.items.length > 0 && totals(usage.items),
    panel("Booked and used", note, usage && report(usage, by.split(","), order)),
    projects.length > 0 && panel("Projects now", projectTable(projects)),
    limits.length > 0 && panel("Limits now", limitTable(limits)),
  ];
}
