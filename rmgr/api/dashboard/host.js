// One host: why it takes no job, its locks, its last hour, and its jobs.

import { get, getAll, path } from "./api.js";
import { chart, hatching, timeline } from "./chart.js";
import { h } from "./dom.js";
import { count, duration, moment, plural, size, words } from "./format.js";
import { cardTable } from "./gpus.js";
import { hostHeading } from "./hostheading.js";
import { jobTable } from "./jobs.js";
import { bar, choice, empty, facts, jobLink, link, panel, stat, table } from "./parts.js";
import { reservationTable } from "./reservations.js";

const USUAL_INDICES = ["ut", "ut_other", "it", "r1m", "mem", "gpu_ut"];
const MOST_ROWS = 20;

function uses(host) {
  const use = (title, { used, total }, text = count) => stat(title, text(used), `of ${text(total)}`, bar(used, total));
  return h("div.stats", null,
    use("Slots in use", host.slots),
    use("Memory booked", host.mem, size),
    host.gpus.total > 0 && use("GPUs in use", host.gpus),
    Object.entries(host.resources).map(([name, counts]) => use(name, counts)),
    stat("Jobs", count(host.jobs.length), ""));
}

function gap({ complete_since }) {
  return complete_since && h("p.muted", null,
    `The master's record began at ${moment(complete_since)}; it begins again after each restart or failover. What came before may be missing.`);
}

function charts(history, { cluster, query, go }) {
  const age = (Date.parse(history.times.at(-1)) - Date.parse(history.times[0])) / 60_000;
  const minutes = [5, 15, 60].find((span) => String(span) === query.minutes) ?? [5, 15].find((span) => span > age) ?? 60;
  const period = timeline(history, minutes);
  const limitsOf = ({ name }) => history.thresholds.filter(({ index }) => index === name);
  const isKnown = ({ name }) => history.load[name]?.some((value) => value !== null);
  const limited = cluster.indices.filter((index) => limitsOf(index).length);
  const rest = cluster.indices.filter((index) => !limited.includes(index) && isKnown(index) &&
    (query.all || !index.built_in || USUAL_INDICES.includes(index.name)));
  const shown = [...limited, ...rest];
  return h("section.panel", { id: "load" },
    h("div.between.caption", null,
      h("h2", null, "Load"),
      h("div.legend", null,
        h("span.ramp", null, h("i.swatch.hatched"), "jobs suspended"),
        choice({ "aria-label": "Period", value: String(minutes), onchange: ({ target }) => go({ minutes: target.value }) },
          [["5", "Last 5 minutes"], ["15", "Last 15 minutes"], ["60", "Last hour"]]),
        h("button", { "aria-pressed": String(Boolean(query.all)), onclick: () => go({ all: query.all ? null : 1 }) }, "All indices"))),
    hatching(),
    shown.length ? h("div.charts", null, shown.map((index) => chart(index, period, limitsOf(index)))) : empty("No load has been heard from this host."),
    gap(history));
}

function story({ reasons, changes, changes_left_out }) {
  return [
    h("div", null, words(reasons)),
    changes_left_out > 0 && h("div.muted", null, `${plural(changes_left_out, "change")} left out`),
    changes.map(({ at, reasons }) => h("div", null, h("span.muted", null, `from ${moment(at)}: `), words(reasons))),
  ];
}

function suspensions(history, { query, go }) {
  const [now, all] = [history.times.at(-1), history.suspensions.toReversed()];
  const shown = query.suspensions ? all : all.slice(0, MOST_ROWS);
  const total = all.length + history.suspensions_left_out;
  const length = ({ since, until, began_earlier }) =>
    `${began_earlier ? "at least " : ""}${duration((Date.parse(until ?? now) - Date.parse(since)) / 1000)}${until ? "" : " so far"}`;
  return all.length > 0 && panel("Suspensions in the last hour",
    table("Suspensions", [
      ["Job", ({ job }) => jobLink(job), "lead"],
      ["From", ({ since, began_earlier }) => `${began_earlier ? "before " : ""}${moment(since)}`],
      ["For", length],
      ["Why", story, "wide"],
    ], shown, ({ job }) => job),
    all.length > MOST_ROWS && h("div.pager", null,
      h("span.muted", null, shown.length < total ? `The latest ${count(shown.length)} of ${count(total)}.` : `All ${count(total)}.`),
      h("button", { onclick: () => go({ suspensions: query.suspensions ? null : "all" }) }, query.suspensions ? "Show fewer" : "Show more")),
    gap(history));
}

export async function hostPage(page) {
  const { subject, cluster } = page;
  const [host, history, jobs, reservations] = await Promise.all([
    get(path`hosts/${subject}`),
    get(path`hosts/${subject}/history`),
    cluster.you.user && get("jobs", { host: subject, limit: MOST_ROWS }),
    cluster.you.user ? getAll("reservations") : [],
  ]);
  const { name, physmem, ...others } = host.facts;
  const reserved = reservations.filter(({ hosts }) => hosts.includes(host.name));
  return [
    hostHeading(host, page, "status"),
    uses(host),
    host.cards.length > 0 && panel("GPUs", cardTable(host)),
    reserved.length > 0 && panel("Reservations", reservationTable(reserved)),
    charts(history, page),
    jobs && panel("Jobs here",
      jobs.items.length ? jobTable(jobs.items) : empty("None."),
      jobs.next && h("p", null, h("a", { href: link("jobs", { host: host.name }) }, `All ${count(host.jobs.length)}`))),
    suspensions(history, page),
    panel("About it", facts([
      ["owners", host.owners.join(", ")],
      ["labels", host.labels.join(", ")],
      ...Object.entries(others).map(([fact, value]) => [fact, String(value)]),
      ["physmem", physmem && size(physmem)],
      ["agent", host.agent_version],
    ])),
  ];
}
