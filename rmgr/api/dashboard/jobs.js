// The list of jobs.

import { get, getPages, path } from "./api.js";
import { h } from "./dom.js";
import { UNKNOWN, count, duration, moment, plural, words } from "./format.js";
import { badge, cut, empty, field, hostLink, jobLink, joined, link, mark, table } from "./parts.js";

const PAGE = 100;
// Finished jobs are listed newest first, from among this many of the latest.
const LATEST = 500;
export const LIVE = ["running", "suspended", "pending", "unknown"];
export const FINISHED = ["done", "failed", "cancelled"];

export function elementCounts({ counts }, states = [...LIVE, ...FINISHED]) {
  return states.filter((state) => counts[state]).map((state) => `${count(counts[state])} ${state}`).join(", ");
}

export const rowText = ({ row }) => Object.entries(row ?? {}).map(([column, value]) => `${column}=${value}`).join(" ");

function hostsOf({ hosts }) {
  return [joined(hosts.slice(0, 2).map(({ name }) => hostLink(name))), hosts.length > 2 && ` +${hosts.length - 2}`];
}

/** Under a filter for one state, an array stands for its elements in that state, so that the rows add up to the count. */
export function jobTable(jobs, only) {
  const state = (job) => (job.counts && only
    ? h("a", { href: link("jobs", { array: job.id, state: only }) }, badge(only, elementCounts(job, [only])))
    : badge(job.state));
  return table("Jobs", [
    ["Job", ({ id }) => jobLink(id), "lead"],
    ["Name", ({ name }) => cut(name), "lead"],
    jobs.some(({ row }) => row) && ["Row", (job) => cut(rowText(job))],
    ["State", state, "lead"],
    ["User", ({ user }) => user],
    ["Queue", ({ queue }) => queue],
    ["Hosts", hostsOf],
    ["Submitted", (job) => moment(job.submitted_at)],
    ["Ran", (job) => (job.started_at && !job.counts ? duration(job.run_seconds) : UNKNOWN), "number"],
    ["Why", (job) => [job.counts && `array: ${elementCounts(job)}`, words(job.reasons)].filter(Boolean).join("; "), "wide"],
  ], jobs, ({ id }) => id);
}

function controls({ cluster, query, go }, counts) {
  const filter = (changes) => go({ ...changes, cursor: null });
  const text = (name, placeholder) => h("input.short", {
    type: "search", name, placeholder, spellcheck: "false", value: query[name] ?? "",
    onchange: ({ target }) => filter({ [name]: target.value.trim() }),
  });
  const chip = (state, ...label) =>
    h("button.chip", { "aria-pressed": String(query.state === state), onclick: () => filter({ state }) }, label);

  function open(event) {
    event.preventDefault();
    const id = new FormData(event.target).get("job").trim();
    if (id) location.hash = link(path`jobs/${id}`);
  }

  return [
    h("div.chips", { role: "group", "aria-label": "State" },
      chip(undefined, query.array ? "all" : "unfinished"),
      [...LIVE, ...FINISHED].map((state) => chip(state, mark(state), state, state in counts && [" ", h("b", null, count(counts[state]))]))),
    h("div.controls", null,
      field("Name", text("name", "train*")),
      field("User", text("user", cluster.you.user)),
      field("Queue", text("queue", cluster.default_queue)),
      field("Host", text("host")),
      h("form", { onsubmit: open }, field("Go to job", h("input.short", { name: "job", placeholder: "41.7", autocomplete: "off", enterkeyhint: "go" }))),
      query.array && h("button.chip", { "aria-pressed": "true", onclick: () => filter({ array: null }) }, `elements of ${query.array}`)),
  ];
}

/** An element that has never started has no row of its own. */
function unlisted(array, state, { items, next }, isWhole) {
  if (!array?.counts) return null;
  if ((!state || state === "pending") && array.counts.pending && array.unstarted !== "") {
    return h("p.muted.wraps", null, `Not listed, since they have not started: ${array.unstarted ? `elements ${array.unstarted}` : "the other elements"}.`);
  }
  const missing = (state ? array.counts[state] : Object.values(array.counts).reduce((a, b) => a + b)) - items.length;
  return isWhole && !next && [undefined, "cancelled"].includes(state) && missing > 0 &&
    h("p.muted", null, `Not listed, since they were cancelled before they started: ${plural(missing, "element")}.`);
}

export async function jobsPage(page) {
  const { state, name, user, queue, host, array, cursor } = page.query;
  const recent = FINISHED.includes(state) && !array;
  const filters = { state, name, user, queue, host, array, cursor, by_element: state && true, all: array && true };
  const [found, parent] = await Promise.all([
    recent ? getPages("jobs", { ...filters, last: LATEST }) : getPages("jobs", filters, PAGE),
    array && get(path`jobs/${array}`),
  ]);
  const { items, next } = found;
  // The counts are of all jobs, or of all of the array's, so they would contradict a narrower list.
  const isNarrowed = Boolean(name || user || queue || host);
  const counts = isNarrowed ? {} : array ? parent.counts ?? {} : page.cluster.jobs;
  const rest = unlisted(parent, state, found, !isNarrowed && !cursor);
  return [
    h("div.heading", null, h("h1", null, "Jobs")),
    h("section.panel", null,
      controls(page, counts),
      items.length ? jobTable(recent ? items.reverse() : items, state) : !rest && empty("No job matches."),
      rest,
      h("div.pager", null,
        recent && h("span.muted", null, `Among the latest ${LATEST} submissions. `, h("code", null, "rmgr jobs --all"), " lists older ones."),
        cursor && h("button", { key: "first", onclick: () => page.go({ cursor: null }) }, "First page"),
        next && h("button", { key: "next", onclick: () => page.go({ cursor: next }) }, "Next page"))),
  ];
}
