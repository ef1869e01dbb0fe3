// The first page: the cluster's totals, and the map of its hosts.

import { Problem, getAll } from "./api.js";
import { h } from "./dom.js";
import { INDEX_TITLES, count, plural } from "./format.js";
import { MOST_CARDS, hostMap } from "./map.js";
import { HOST_STATUSES, bar, choice, empty, field, link, mark, stat } from "./parts.js";

const BY_STATUS = "-";

function totals({ hosts, slots, jobs }, all) {
  const inReach = all - hosts.unavail - hosts.unreach;
  const ofJobs = (title, state) =>
    h("a.stat", { href: link("jobs", { state }) },
      h("span.muted", null, title), h("p", null, h("b", null, count(jobs[state])), " ", mark(state)));
  return h("div.stats", null,
    stat("Hosts in reach", count(inReach), `of ${count(all)}`, bar(inReach, all)),
    stat("Slots in use", count(slots.used), `of ${count(slots.total)}`, bar(slots.used, slots.total)),
    ofJobs("Running jobs", "running"),
    ofJobs("Suspended jobs", "suspended"),
    ofJobs("Pending jobs", "pending"),
    jobs.unknown > 0 && ofJobs("Jobs out of reach", "unknown"));
}

function controls({ cluster, query, go }, index, legend, note) {
  const indices = cluster.indices.map(({ name }) => [name, INDEX_TITLES.has(name) ? `${INDEX_TITLES.get(name)} (${name})` : name]);
  const text = (name, placeholder) => h("input", {
    type: "search", name, placeholder, spellcheck: "false", value: query[name] ?? "",
    onchange: ({ target }) => go({ [name]: target.value.trim() }),
  });
  const chips = HOST_STATUSES.map((status) => h("button.chip", {
    class: !cluster.hosts[status] && query.status !== status && "none",
    "aria-pressed": String(query.status === status),
    onclick: () => go({ status: query.status === status ? null : status }),
  }, mark(status), status, " ", h("b", null, count(cluster.hosts[status]))));
  return [
    h("div.controls", null,
      field("Colour by", choice(
        { name: "by", value: index?.name ?? BY_STATUS, onchange: ({ target }) => go({ by: target.value }) },
        [[BY_STATUS, "Status"], ...indices])),
      field("Hosts", text("hosts", "desk*, node[01-16]")),
      field("Where", text("where", "mem > 4G")),
      legend),
    h("div.between.caption", null,
      h("div.chips", { role: "group", "aria-label": "Show only one status" }, chips),
      h("span.muted", null, note)),
  ];
}

async function fetchHosts(query, index, all) {
  const filter = { hosts: query.hosts, where: query.where, status: query.status };
  const brief = index ? { indices: index.name, fields: "name,status,load" } : { fields: "name,status" };
  const hosts = all > MOST_CARDS ? await getAll("load", { ...filter, ...brief }) : null;
  return hosts?.length > MOST_CARDS ? hosts : getAll("hosts", filter);
}

export async function hostsPage(page) {
  const { cluster, query } = page;
  const all = Object.values(cluster.hosts).reduce((sum, number) => sum + number);
  const index = cluster.indices.find(({ name }) => name === (query.by ?? "ut"));
  let legend, map, note = "";
  try {
    const hosts = await fetchHosts(query, index, all);
    note = hosts.length === all ? plural(all, "host") : `${count(hosts.length)} of ${plural(all, "host")}`;
    if (hosts.length) [legend, map] = hostMap(hosts, index);
    else map = all ? empty("No host matches.") : empty("No host has joined yet. ", h("code", null, "rmgr join-token"), " prints a token for one.");
  } catch (error) {
    // A mistyped filter must leave the controls there to fix it with.
    if (!(error instanceof Problem && [400, 404].includes(error.status))) throw error;
    map = h("p.problem", { role: "alert" }, error.message);
  }
  return [h("h1.unseen", null, "Hosts"), totals(cluster, all), h("section.panel", null, controls(page, index, legend, note), map)];
}
