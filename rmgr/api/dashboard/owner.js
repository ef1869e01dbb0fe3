// A host as its owner sees it: what jobs take of it, and the owners' rules.

import { actionButton } from "./actions.js";
import { get, path } from "./api.js";
import { aside } from "./aside.js";
import { h } from "./dom.js";
import { UNKNOWN, amount, count, duration, hours, plural, size } from "./format.js";
import { hostHeading } from "./hostheading.js";
import { badge, bar, cut, empty, field, jobLink, panel, stat, table } from "./parts.js";

const GIB = 2 ** 30;
// Each fetch adds up a week.
const REST_MS = 5000;
// The key, the label, and how many of the API's units make one of the form's.
const AMOUNTS = [["idle", "Untouched for, minutes", 60], ["keep_cpus", "Keep CPUs", 1], ["keep_mem", "Keep memory, GiB", GIB], ["keep_gpus", "Keep GPUs", 1]];

function taken(host, { jobs, given }) {
  const sum = (name) => (jobs.some((job) => job[name] === null) ? null : jobs.reduce((total, job) => total + job[name], 0));
  const use = (title, used, total, unit) =>
    stat(title, amount(used, unit), used === null ? "not known" : total ? `of ${amount(total, unit)}` : "", used !== null && bar(used, total));
  return h("div.stats", null,
    use("CPUs that jobs use", sum("cpus"), host.facts.ncpus),
    use("Memory that jobs use", sum("mem"), host.facts.physmem, "bytes"),
    host.cards.length > 0 && use("GPUs that jobs hold", host.gpus.used, host.cards.length),
    stat("Given in 7 days", given ? hours(given.cpu_seconds) : UNKNOWN, given ? `CPU hours, in ${plural(given.attempts, "run")}` : "not known"));
}

function guests(host, { jobs }) {
  const positions = ({ gpus }) => host.cards.filter(({ uuid }) => gpus.includes(uuid)).map(({ index }) => `no. ${index}`).join(", ");
  return jobs.length === 0 ? empty("No job is here.") : table("What runs here", [
    ["Job", ({ id }) => jobLink(id), "lead"],
    ["Name", ({ name }) => cut(name), "lead"],
    ["State", ({ state }) => badge(state), "lead"],
    ["User", ({ user }) => user],
    ["Slots", ({ slots }) => count(slots), "number"],
    ["CPUs busy", ({ cpus }) => amount(cpus), "number"],
    ["Memory", ({ mem }) => amount(mem, "bytes"), "number"],
    host.cards.length > 0 && ["GPUs", positions],
    ["Can be moved", ({ movable }) => (movable ? "yes" : "no")],
    ["Why", ({ reasons }) => reasons.join("; "), "wide"],
  ], jobs, ({ id }) => id);
}

function ruleTable({ owner_rules }) {
  return owner_rules.length === 0 ? empty("No owner has set any. The site's rules apply.") : table("Rules", [
    ["Set by", ({ by }) => by, "lead"],
    ["Jobs run during", (rules) => rules.hours ?? "any time"],
    ["Once untouched for", ({ idle }) => (idle ? duration(idle) : UNKNOWN)],
    ["Kept from jobs", ({ keep_cpus, keep_mem, keep_gpus }) =>
      [keep_cpus && plural(keep_cpus, "CPU"), keep_mem && `${size(keep_mem)} of memory`, keep_gpus && plural(keep_gpus, "GPU")].filter(Boolean).join(", ") || "nothing"],
  ], owner_rules, ({ by }) => by);
}

function ruleForm(host, { cluster: { you }, act }) {
  const route = path`hosts/${host.name}/owner`;
  const mine = host.owner_rules.find(({ by }) => by === you.user);
  const amounts = AMOUNTS.filter(([name]) => name !== "keep_gpus" || host.cards.length > 0);

  function submit(event) {
    event.preventDefault();
    const form = Object.fromEntries(new FormData(event.target));
    const body = { hours: form.hours.trim(), ...Object.fromEntries(amounts.map(([name, , unit]) => [name, Math.round(form[name] * unit)])) };
    act(`Set your rules for ${host.name}`, ["PATCH", route, { body }], () => `your rules for ${host.name} are saved`);
  }

  const drop = () => act(`Drop your rules for ${host.name}`, ["DELETE", route], () => `your rules for ${host.name} are dropped`);
  return (host.may_lock || mine) && h("form.controls", { onsubmit: submit, "aria-label": "Your rules" },
    host.may_lock && [
      field("Jobs run during", h("input.long", { name: "hours", value: mine?.hours ?? "", placeholder: "Mon-Fri 19:00-07:00, Sat-Sun", spellcheck: "false", autocomplete: "off" })),
      amounts.map(([name, label, unit]) => field(label,
        h("input.short", { name, type: "number", min: 0, step: unit === 1 ? 1 : "any", value: mine?.[name] ? String(mine[name] / unit) : "" }))),
      actionButton({ key: "save", type: "submit", class: "primary" }, "Save my rules"),
    ],
    mine && actionButton({ key: "drop", onclick: drop }, "Drop my rules"));
}

export async function ownerPage(page) {
  const route = path`hosts/${page.subject}`;
  const [host, [report, note]] = await Promise.all([get(route), aside(page, "owner", () => get(`${route}/owner`), REST_MS)]);
  return [
    hostHeading(host, page, "owner"),
    report && taken(host, report),
    panel("What runs here", note, report && guests(host, report)),
    panel("The owners' rules", ruleTable(host), ruleForm(host, page)),
  ];
}
