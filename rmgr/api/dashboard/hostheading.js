// The top of a host's pages: its status, its lock, and why it takes no job.

import { actionButton, partly } from "./actions.js";
import { path } from "./api.js";
import { h } from "./dom.js";
import { moment, plural } from "./format.js";
import { badge, choice, field, link, reasonList } from "./parts.js";

const LOCK_TIMES = [["", "until unlocked"], ["1800", "30 minutes"], ["7200", "2 hours"], ["28800", "8 hours"], ["86400", "a day"]];

function locked({ name, locks, stopping }) {
  if (!locks.length) return partly(`${name} was locked, and is no longer`);
  return stopping.length ? partly(`${name} is locked, but ${plural(stopping.length, "job")} may still be running there`) : `${name} is locked`;
}

function unlocked({ name, locks }) {
  return locks.length ? partly(`${name} is still locked by ${locks.map(({ by }) => by).join(", ")}`) : `${name} is unlocked`;
}

function locking(host, { cluster: { you }, act }) {
  if (!you.user) return h("p.muted", null, "To lock this host, sign in with ", h("code", null, "rmgr dashboard"), ".");
  const route = path`hosts/${host.name}/lock`;
  const mine = host.locks.some(({ by }) => by === you.user);
  const others = host.locks.some(({ by }) => by !== you.user);
  if (!host.may_lock && !mine) return null;
  const unlock = (all) => act(`Unlock ${host.name}`, ["DELETE", route, { query: { all } }], unlocked);

  function submit(event) {
    event.preventDefault();
    if (mine) return unlock(false);
    const { reason, seconds } = Object.fromEntries(new FormData(event.target));
    // The fields are about to go.
    event.target.querySelector("button").focus();
    act(`Lock ${host.name}`, ["PUT", route, { body: { reason: reason.trim() || null, seconds: Number(seconds) || null } }], locked);
  }

  // One button for both, so that it keeps the focus.
  return h("form.controls", { onsubmit: submit },
    !mine && [
      field("Reason", h("input", { name: "reason", maxlength: 4096, placeholder: "optional", autocomplete: "off" })),
      field("For", choice({ name: "seconds" }, LOCK_TIMES)),
    ],
    actionButton({ key: "lock", type: "submit", class: "primary" }, mine ? "Unlock" : "Lock"),
    others && you.role === "admin" && actionButton({ key: "all", onclick: () => unlock(true) }, "Lift all locks"));
}

function obstacles(host) {
  const timed = host.locks.filter(({ until }) => until).map(({ by, until }) => `the lock of ${by} runs out at ${moment(until)}`);
  const moving = host.stopping.length ? [`not yet confirmed to have stopped: job ${host.stopping.join(", ")}`] : [];
  return host.reasons.length > 0 && h("section.callout", { class: host.status === "ok" ? "busy" : host.status },
    h("h2", null, ["ok", "reserved"].includes(host.status) ? "It is not open to every job" : "It takes no new jobs"),
    reasonList([...host.reasons, ...[...timed, ...moving].map((text) => ({ text }))]));
}

export function hostHeading(host, page, view) {
  const tab = (name, text, place) => h("a.chip", { href: link(place), "aria-current": name === view && "page" }, text);
  return [
    h("div.heading", null,
      h("div.title", null, h("h1", null, host.name), badge(host.status),
        page.cluster.you.user && h("div.chips", null,
          tab("status", "Status", path`hosts/${host.name}`), tab("owner", "Owner's view", path`hosts/${host.name}/owner`))),
      locking(host, page)),
    obstacles(host),
  ];
}
