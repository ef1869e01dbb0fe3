// What several pages are made of.

import { path, queryString } from "./api.js";
import { h, patch } from "./dom.js";
import { withLocalTimes } from "./format.js";

export const HOST_STATUSES = ["ok", "busy", "reserved", "locked", "closed", "unreach", "unavail"];

/** Each status and state has a shape of its own, so that none is told by colour alone. */
export const mark = (status) => h("i.mark", { class: status, "aria-hidden": "true" });
export const badge = (status, text = status) => h("span.badge", { class: status }, mark(status), text);

export const link = (page, query = {}) => `#/${page}${queryString(query)}`;
export const hostLink = (name) => h("a", { href: link(path`hosts/${name}`) }, name);
export const jobLink = (id) => h("a", { href: link(path`jobs/${id}`) }, id);
export const joined = (items) => items.map((item, i) => [i ? ", " : "", item]);
export const cut = (text) => text && h("span.cut", { title: text }, text);
export const empty = (...text) => h("p.empty", null, text);
export const reasonList = (reasons) => h("ul.reasons", null, reasons.map((reason) => h("li", null, withLocalTimes(reason.text))));

export function panel(title, ...content) {
  return h("section.panel", { key: title }, h("h2", null, title), content);
}

export function bar(used, total) {
  const width = `${total ? Math.min((100 * used) / total, 100) : 0}%`;
  return h("svg.bar", { "aria-hidden": "true" }, h("rect", { width, height: "100%" }));
}

export const meter = (used, total, text) => h("span.meter", null, bar(used, total), text);

export function stat(title, value, note, ...more) {
  return h("div.stat", { key: title }, h("span.muted", null, title), h("p", null, h("b", null, value), " ", note), more);
}

/** Rows of [name, value]; one with no value is left out. */
export function facts(rows) {
  const given = rows.filter(([, value]) => value !== null && value !== undefined && value !== false && value !== "");
  return h("dl.facts", null, given.map(([name, value]) => [h("dt", { key: name }, name), h("dd", { key: name }, value)]));
}

/**
 * Columns of [title, cell(row), class]; one that is false is left out. `keyOf` names a row across refreshes.
 * On a narrow screen a row becomes a card, which begins with its `lead` cells and ends with its `wide` ones.
 */
export function table(label, allColumns, rows, keyOf = () => null) {
  const columns = allColumns.filter(Boolean);
  const head = h("tr", null, columns.map(([title, , kind]) => h("th", { key: title, scope: "col", class: kind }, title)));
  const body = rows.map((row) => h("tr", { key: keyOf(row) },
    columns.map(([title, cell, kind]) => h("td", { key: title, class: kind, "data-title": title }, cell(row)))));
  return h("div.scroll", { key: label }, h("table", { "aria-label": label }, h("thead", null, head), h("tbody", null, body)));
}

export function field(label, control) {
  return h("label.field", { key: label }, h("span", null, label), control);
}

/** Options of [value, text]. */
export function choice(attributes, options) {
  return h("select", attributes, options.map(([value, text]) => h("option", { key: value, value }, text)));
}

const tip = document.getElementById("tip");

export function showTip(x, y, ...content) {
  patch(tip, content);
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  tip.style.left = `${Math.max(Math.min(x - width / 2, document.documentElement.clientWidth - width - 8), 8)}px`;
  tip.style.top = `${y - height - 8 > 0 ? y - height - 8 : y + 32}px`;
}

export function hideTip() {
  tip.hidden = true;
}
