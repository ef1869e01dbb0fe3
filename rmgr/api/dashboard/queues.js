// The queues.

import { getAll } from "./api.js";
import { h } from "./dom.js";
import { UNKNOWN, count, duration, moment, plural, size } from "./format.js";
import { badge, link, table } from "./parts.js";

function switches({ enabled, paused, open }) {
  if (enabled && !paused && open) return badge("ok", "open");
  return h("div.chips", null,
    !enabled && badge("closed", "disabled"), paused && badge("suspended", "paused"), !open && badge("busy", "window closed"));
}

function limits({ limits: { max }, max_running, max_running_per_user }) {
  const each = [max.slots && plural(max.slots, "slot"), max.mem && size(max.mem), max.time && duration(max.time), max.gpus && plural(max.gpus, "GPU")].filter(Boolean);
  return [
    each.length && `${each.join(", ")} a job`,
    max_running !== null && `${count(max_running)} running`,
    max_running_per_user !== null && `${count(max_running_per_user)} running a user`,
  ].filter(Boolean).join("; ") || UNKNOWN;
}

const jobsIn = (state) => ({ name, counts }) =>
  counts[state] ? h("a", { href: link("jobs", { queue: name, state }) }, count(counts[state])) : h("span.muted", null, "0");

export async function queuesPage() {
  return [
    h("div.heading", null, h("h1", null, "Queues")),
    h("section.panel", null, table("Queues", [
      ["Queue", (queue) => [
        h("a", { href: link("jobs", { queue: queue.name }) }, queue.name), " ", queue.default && h("span.muted", null, "default"),
        queue.description && h("div.muted", null, queue.description),
      ], "lead wraps"],
      ["Status", switches, "lead"],
      ["Priority", ({ priority }) => priority, "number"],
      ["Running", jobsIn("running"), "number"],
      ["Suspended", jobsIn("suspended"), "number"],
      ["Pending", jobsIn("pending"), "number"],
      ["Slots in use", ({ slots }) => count(slots), "number"],
      ["Hosts in reach", (queue) => `${count(queue.hosts_in_reach)} of ${count(queue.hosts)}`, "number"],
      ["Empty by", ({ empty_by }) => moment(empty_by)],
      ["At most", limits, "wide"],
    ], await getAll("queues"), ({ name }) => name)),
  ];
}
