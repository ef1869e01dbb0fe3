// The GPUs, card by card.

import { getAll } from "./api.js";
import { h } from "./dom.js";
import { UNKNOWN, amount, count, plural, size } from "./format.js";
import { badge, bar, choice, empty, field, hostLink, jobLink, mark, stat, table } from "./parts.js";

const HOSTS_A_PAGE = 48;
// Each state of a card, with its mark.
const STATES = new Map([["free", "ok"], ["in use", "running"], ["suspended", "suspended"], ["withheld", "busy"], ["not offered", "closed"]]);

/** A card's state, and why. No card is free on a host that takes no job. */
function standing(card, host) {
  const own = [card.kept && "kept by an owner", card.withheld?.replace(/^is /, "")].filter(Boolean).join("; ");
  if (card.job) return [card.job_state === "suspended" ? "suspended" : "in use", card.job_state === "unknown" ? "its host is out of reach" : own];
  if (own) return ["withheld", own];
  if (host.status !== "ok") return ["not offered", `its host is ${host.status}`];
  const obstacle = host.reasons.find(({ code }) => code !== "host_suspended_job");
  if (obstacle) return ["not offered", obstacle.text];
  return host.slots.used < host.slots.total ? ["free", ""] : ["not offered", "its host has no free slot"];
}

const holder = ({ job, user }) => job && h("span", null, "job ", jobLink(job), user && ` of ${user}`);

export function cardTable(host) {
  const state = (card) => standing(card, host)[0];
  return table("GPUs", [
    ["GPU", ({ index }) => String(index)],
    ["Model", ({ model }) => model, "lead"],
    ["Memory", ({ mem }) => mem && size(mem)],
    ["State", (card) => badge(STATES.get(state(card)), state(card)), "lead"],
    ["Held by", holder],
    ["Why", (card) => standing(card, host)[1], "wide"],
  ], host.cards, ({ uuid }) => uuid);
}

function tile(card) {
  return h("li.gpu", { key: card.uuid, class: STATES.get(card.state) },
    h("div.between", null,
      h("span", null, h("b", null, String(card.index)), " ", card.model?.replace(/^NVIDIA (GeForce )?/, "") ?? "GPU", " ", h("span.muted", null, card.mem && size(card.mem))),
      badge(STATES.get(card.state), card.state)),
    (card.job || card.why) && h("p.muted", null, holder(card), card.job && card.why && "; ", card.why));
}

function machine(host) {
  const use = host.load.gpu_ut;
  return h("section.machine", { key: host.name, "aria-label": host.name },
    h("div.between", null,
      h("div.title", null, h("h2", null, hostLink(host.name)), badge(host.status)),
      h("span.muted", null, `GPU use ${amount(use, "share")}`)),
    h("ul", null, host.cards.map(tile)));
}

export async function gpusPage({ query, go }) {
  const hosts = await getAll("hosts", { where: "ngpus > 0", fields: "name,status,reasons,slots,cards,load" });
  const heading = h("div.heading", null, h("h1", null, "GPUs"));
  if (!hosts.length) return [heading, h("section.panel", null, empty("No host has a GPU."))];
  for (const host of hosts) for (const card of host.cards) [card.state, card.why] = standing(card, host);
  const models = [...new Set(hosts.flatMap(({ cards }) => cards.map(({ model }) => model ?? UNKNOWN)))].sort();
  const isOfModel = ({ model }) => !query.model || (model ?? UNKNOWN) === query.model;
  const all = hosts.flatMap(({ cards }) => cards).filter(isOfModel);
  const inState = (state) => all.filter((card) => card.state === state).length;
  const matching = hosts
    .map((host) => ({ ...host, cards: host.cards.filter((card) => isOfModel(card) && (!query.state || card.state === query.state)) }))
    .filter(({ cards }) => cards.length);
  const first = Math.max(Number(query.cursor) || 0, 0);
  const shown = matching.slice(first, first + HOSTS_A_PAGE);
  const held = inState("in use") + inState("suspended");
  const chip = ([state, tone]) => h("button.chip", {
    "aria-pressed": String(query.state === state), onclick: () => go({ state: query.state === state ? null : state, cursor: null }),
  }, mark(tone), state, " ", h("b", null, count(inState(state))));
  return [
    heading,
    h("div.stats", null,
      stat("Free now", count(inState("free")), `of ${count(all.length)}`, bar(inState("free"), all.length)),
      stat("Held by jobs", count(held), `of ${count(all.length)}`, bar(held, all.length))),
    h("section.panel", { id: "gpus" },
      h("div.controls", null,
        field("Model", choice({ name: "model", value: query.model ?? "", onchange: ({ target }) => go({ model: target.value, cursor: null }) },
          [["", "Any"], ...models.map((model) => [model, model])])),
        h("div.chips", { role: "group", "aria-label": "Show only one state" }, [...STATES].map(chip))),
      shown.length ? h("div.machines", null, shown.map(machine)) : empty("No GPU matches."),
      (first > 0 || matching.length > HOSTS_A_PAGE) && h("div.pager", null,
        h("span.muted", null, `${count(shown.length)} of ${plural(matching.length, "host")}.`),
        first > 0 && h("button", { key: "first", onclick: () => go({ cursor: null }) }, "First page"),
        first + HOSTS_A_PAGE < matching.length && h("button", { key: "next", onclick: () => go({ cursor: first + HOSTS_A_PAGE }) }, "Next page"))),
  ];
}
