// Reservations on a time line, with the jobs that are in their way.

import { getAll } from "./api.js";
import { h } from "./dom.js";
import { clock, count, day, duration, moment, plural } from "./format.js";
import { badge, choice, cut, empty, hostLink, jobLink, joined, link, panel, table } from "./parts.js";

const DAY_MS = 86_400_000;
// The days that are shown, and the hours from one tick to the next.
const SPANS = new Map([[1, 3], [7, 24], [28, 96], [91, 336], [364, 1344]]);
const SPAN_NAMES = [["1", "Next 24 hours"], ["7", "Next 7 days"], ["28", "Next 4 weeks"], ["91", "Next 3 months"], ["364", "Next year"]];
const MOST_NAMED = 6;

const toneOf = ({ maintenance }) => (maintenance ? "closed" : "reserved");
const whom = ({ maintenance, users, projects }) =>
  maintenance ? "maintenance" : [...users, ...projects.map((name) => `project ${name}`)].join(", ");

function some(items, show) {
  return [joined(items.slice(0, MOST_NAMED).map(show)), items.length > MOST_NAMED && ` and ${count(items.length - MOST_NAMED)} more`];
}

/** By the calendar and not by adding milliseconds, so that they stay on the hour across a change of the clocks. */
function ticks(from, to, hours) {
  const [start, found] = [new Date(from), []];
  for (let step = 1; ; step++) {
    const tick = new Date(start.getFullYear(), start.getMonth(), start.getDate(), step * hours);
    if (tick >= to) return found;
    if (tick > from) found.push(tick);
  }
}

function timeLine(reservations, now, days) {
  const to = now + days * DAY_MS;
  const share = (time) => Math.min(Math.max((time - now) / (to - now), 0), 1);
  const percent = (part) => `${(100 * part).toFixed(2)}%`;
  const marks = ticks(now, to, SPANS.get(days));
  const label = (tick) => (days === 1 ? clock(tick) : day(tick, days === 7));

  function lane(reservation) {
    const [begins, ends] = [reservation.begins_at, reservation.ends_at].map((time) => share(Date.parse(time)));
    const text = `${reservation.name}: ${moment(reservation.begins_at)} to ${moment(reservation.ends_at)}`;
    return h("div.lane", { key: reservation.name, class: toneOf(reservation) },
      h("div", null, h("b", null, cut(reservation.name)), h("span.muted", null, cut(`${plural(reservation.hosts.length, "host")}, ${whom(reservation)}`))),
      h("svg", { role: "img", "aria-label": text },
        marks.map((tick) => h("line", { x1: percent(share(tick)), x2: percent(share(tick)), y2: "100%" })),
        begins < 1
          ? h("rect", { x: percent(begins), width: percent(Math.max(ends - begins, 0.004)), y: "25%", height: "50%", rx: 3 })
          : h("text", { x: "99%", y: "60%", "text-anchor": "end" }, `from ${moment(reservation.begins_at)} →`)));
  }

  return h("div.timeline", null,
    h("div.lane.axis", { "aria-hidden": "true" }, h("div"), h("svg", null,
      h("text", { y: "75%" }, "now"),
      marks.filter((tick) => share(tick) > 0.1 && share(tick) < 0.95).map((tick) =>
        h("text", { x: percent(share(tick)), y: "75%", "text-anchor": "middle" }, label(tick))))),
    reservations.map(lane));
}

export function reservationTable(reservations) {
  const inTheWay = ({ id, user, moves_at }) =>
    h("span", null, "job ", jobLink(id), ` of ${user} (${moves_at ? `evicted at ${moment(moves_at)}` : "cannot be moved"})`);
  const notes = ({ reason, in_the_way }) => [reason && h("div", null, reason), in_the_way.length > 0 && h("div", null, "In its way: ", some(in_the_way, inTheWay))];
  return table("Reservations", [
    ["Name", ({ name }) => cut(name), "lead"],
    ["State", ({ active }) => (active ? badge("reserved", "on") : badge("pending", "ahead")), "lead"],
    ["For", whom, "wraps"],
    ["Hosts", ({ hosts }) => some(hosts, hostLink), "wraps"],
    ["From", ({ begins_at }) => moment(begins_at)],
    ["Until", ({ ends_at }) => moment(ends_at)],
    ["Lasts", ({ begins_at, ends_at }) => duration((Date.parse(ends_at) - Date.parse(begins_at)) / 1000)],
    ["By", ({ by }) => by],
    ["Notes", notes, "wide"],
  ], reservations, ({ name }) => name);
}

export async function reservationsPage({ cluster, query, go }) {
  const [reservations, now] = [await getAll("reservations"), Date.parse(cluster.now)];
  const heading = h("div.heading", null, h("h1", null, "Reservations"),
    cluster.hosts.reserved > 0 && h("a", { href: link("hosts", { status: "reserved" }) }, `${plural(cluster.hosts.reserved, "host")} reserved now`));
  if (!reservations.length) return [heading, h("section.panel", null, empty("None is on or ahead. ", h("code", null, "rmgr reserve"), " makes one."))];
  const last = Math.max(...reservations.map(({ ends_at }) => Date.parse(ends_at)));
  const days = SPANS.has(Number(query.days)) ? Number(query.days) : [1, 7].find((days) => now + days * DAY_MS >= last) ?? 28;
  return [
    heading,
    h("section.panel", { id: "timeline" },
      h("div.between.caption", null,
        h("h2", null, "Time line ", h("span.muted", null, Intl.DateTimeFormat().resolvedOptions().timeZone)),
        choice({ "aria-label": "Period", value: String(days), onchange: ({ target }) => go({ days: target.value }) }, SPAN_NAMES)),
      timeLine(reservations, now, days)),
    panel("Details", reservationTable(reservations)),
  ];
}
