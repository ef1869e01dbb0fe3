// The map of hosts: cards for a few, named tiles for some hundreds, and cells for thousands.

import { path } from "./api.js";
import { h } from "./dom.js";
import { INDEX_TITLES, amount, count, plural, words } from "./format.js";
import { badge, bar, hideTip, link, mark, showTip } from "./parts.js";

export const MOST_CARDS = 24;
const MOST_TILES = 200;
const MOST_LARGE_CELLS = 1500;
const MOST_GROUPS = 16;
const LEVELS = 6;
const IDLE_EDGES = [60, 300, 900, 3600, 4 * 3600];

// The map is one stop for Tab; this is the host that takes it.
let current = null;

/** The values between one level and the next, rising. */
function edgesOf(index, hosts) {
  if (index.name === "it") return IDLE_EDGES;
  if (index.unit === "share") return [0.1, 0.3, 0.5, 0.7, 0.9];
  const values = hosts.map((host) => host.load[index.name]).filter(Number.isFinite).sort((a, b) => a - b);
  // Less the highest few, so that one outlier does not flatten the rest.
  const [least, most] = [Math.min(values[0] ?? 0, 0), Math.max(values[Math.round((values.length - 1) * 0.98)] ?? 0, 1)];
  const rough = (most - least) / LEVELS;
  const power = index.unit === "bytes" ? 2 ** Math.floor(Math.log2(Math.max(rough, 1))) : 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 1.5, 2, 2.5, 5, 10].find((factor) => power * factor >= rough);
  return Array.from({ length: LEVELS - 1 }, (_, i) => (Math.floor(least / step) + i + 1) * step);
}

/** The stronger colour is always the worse end. */
const levelClass = (index, position) => `level${index.worse === "higher" ? position : LEVELS - 1 - position}`;

function legend(index, edges) {
  const swatch = (position) => h("i.swatch", { class: levelClass(index, position) });
  return h("div.legend", null,
    h("span", null, INDEX_TITLES.get(index.name) ?? index.name),
    h("span.ramp", null, swatch(0), edges.map((edge, i) => [amount(edge, index.unit), swatch(i + 1)])),
    h("span.ramp", null, h("i.swatch.blank"), "unknown"));
}

/** By the first letters of their names, where that makes a few groups. */
function grouped(hosts) {
  const groups = new Map();
  for (const host of hosts) {
    const prefix = host.name.match(/^[a-z]*/i)[0].toLowerCase();
    groups.get(prefix)?.push(host) ?? groups.set(prefix, [host]);
  }
  const useful = groups.size > 1 && groups.size <= MOST_GROUPS && hosts.length > MOST_CARDS;
  return useful ? [...groups] : [[null, hosts]];
}

function card(host, index, paint, value) {
  return [
    h("div.between", null, h("b.name", null, host.name), badge(host.status)),
    index && h("div.reading", { class: paint }, h("b", null, value), INDEX_TITLES.get(index.name) ?? index.name),
    h("div.between.muted", null,
      h("span", null, `${count(host.slots.used)} of ${plural(host.slots.total, "slot")}`),
      h("span", null, plural(host.jobs.length, "job"))),
    bar(host.slots.used, host.slots.total),
    h("p.muted.why", null, words(host.reasons) || host.labels.join(", ")),
  ];
}

function describe({ target }) {
  const cell = target.closest("a[aria-label]");
  if (!cell) return hideTip();
  const box = cell.getBoundingClientRect();
  showTip(box.left + box.width / 2, box.top, cell.getAttribute("aria-label"));
}

function onFocus({ target }) {
  const map = target.closest("#map");
  if (!map) return hideTip();
  current = target.getAttribute("href");
  map.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  target.setAttribute("tabindex", 0);
  describe({ target });
}

function inNextRow(cells, from, direction) {
  const origin = cells[from];
  const aside = (cell) => Math.abs(cell.offsetLeft - origin.offsetLeft);
  let best = null;
  for (let i = from; cells[i] && (!best || cells[i].offsetTop === best.offsetTop); i += direction) {
    if (cells[i].offsetTop !== origin.offsetTop && (!best || aside(cells[i]) < aside(best))) best = cells[i];
  }
  return best;
}

function onKey(event) {
  const cells = [...event.currentTarget.querySelectorAll("a")];
  const at = cells.indexOf(event.target);
  const move = {
    ArrowLeft: () => cells[at - 1], ArrowRight: () => cells[at + 1],
    ArrowUp: () => inNextRow(cells, at, -1), ArrowDown: () => inNextRow(cells, at, 1),
    Home: () => cells[0], End: () => cells.at(-1),
  }[event.key];
  if (!move || event.altKey || event.metaKey) return;
  event.preventDefault();
  move()?.focus();
}

/** The legend and the map. With no index, coloured by status. */
export function hostMap(hosts, index) {
  const edges = index && edgesOf(index, hosts);
  const shape = hosts.length <= MOST_CARDS && hosts[0].slots ? "cards" : hosts.length <= MOST_TILES ? "tiles" : "cells";
  const hrefOf = (host) => link(path`hosts/${host.name}`);
  const entry = hosts.find((host) => hrefOf(host) === current) ?? hosts[0];

  function cell(host) {
    const number = index && host.load[index.name];
    const value = index && amount(number, index.unit);
    let paint = `tinted ${host.status}`;
    if (index) paint = Number.isFinite(number) ? levelClass(index, edges.filter((edge) => number >= edge).length) : "blank";
    const common = { href: hrefOf(host), tabindex: host === entry ? 0 : -1 };
    if (shape === "cards") return h("a", common, card(host, index, paint, value));
    const label = `${host.name}: ${host.status}${index ? `, ${index.name} ${value}` : ""}`;
    const sign = host.status !== "ok" && mark(host.status);
    return h("a", { ...common, class: paint, "aria-label": label }, shape === "cells" ? sign : [
      h("span.name", null, host.name.split(".")[0]),
      h("span.between", null, h("b", null, value ?? host.status), sign),
    ]);
  }

  const listeners = { onkeydown: onKey, onpointerover: describe, onpointerleave: hideTip };
  return [
    index && legend(index, edges),
    h("div.map", { id: "map", class: hosts.length > MOST_LARGE_CELLS && "dense", ...listeners, role: "group", "aria-label": "Hosts; the arrow keys move between them" },
      grouped(hosts).map(([prefix, members]) => [
        prefix !== null && h("h2", { key: prefix }, prefix || "other", " ", h("span.muted", null, count(members.length))),
        h("div", { key: prefix, class: shape }, members.map(cell)),
      ])),
  ];
}

document.addEventListener("focusin", onFocus);
