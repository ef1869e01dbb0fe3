// One job: why it is as it is, what it asked for and used, its files and its output.

import { get, path } from "./api.js";
import { h } from "./dom.js";
import { count, duration, moment, plural, size, withLocalTimes } from "./format.js";
import { buttons } from "./jobactions.js";
import { FINISHED, elementCounts, rowText } from "./jobs.js";
import { usePanel } from "./jobuse.js";
import { keptPanel } from "./kept.js";
import { outputPanel } from "./output.js";
import { badge, facts, hostLink, jobLink, joined, link, mark, panel, reasonList, table } from "./parts.js";

const AS_THEY_PROCEED = ["done", "failed", "cancelled", "running", "suspended", "unknown", "pending"];

function progress(job, why) {
  const states = AS_THEY_PROCEED.filter((state) => job.counts[state]);
  const sum = (some) => some.reduce((total, state) => total + job.counts[state], 0);
  const percent = (some) => `${(100 * sum(some)) / sum(states)}%`;
  return [
    h("h2", null, `${count(sum(FINISHED))} of ${plural(sum(states), "element")} finished`),
    h("svg.bar.stacked", { "aria-hidden": "true" }, states.map((state, i) =>
      h("rect", { class: state, x: percent(states.slice(0, i)), width: percent([state]), height: "100%" }))),
    h("div.chips", null, states.map((state) =>
      h("a.chip", { href: link("jobs", { array: job.id, state }) }, mark(state), `${count(job.counts[state])} ${state}`))),
    why.reasons.length > 0 && [h("h3", null, "Why some are not running"), reasonList(why.reasons)],
  ];
}

function explanation(job, why) {
  return h("section.callout", { class: why.state, id: "why" },
    job.counts && !job.finished ? progress(job, why) : [h("h2", null, withLocalTimes(why.summary)), why.reasons.length > 1 && reasonList(why.reasons.slice(1))],
    why.resumes_when.length > 0 && [h("h3", null, "To resume"), reasonList(why.resumes_when)],
    why.expected_start && h("p", null, `${job.counts ? "The next is expected" : "Expected"} to start by ${moment(why.expected_start)}.`),
    why.host_tests.length > 0 && !(job.counts && job.state !== "pending") && table("What keeps it off the hosts", [
      ["Ruled out", ({ hosts }) => plural(hosts, "host")],
      ["The nearest of them", ({ nearest }) => withLocalTimes(nearest.text), "wide"],
    ], why.host_tests));
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function details(job) {
  const { request } = job;
  const ran = job.started_at && !job.counts;
  return h("div.columns", null,
    panel("Request", facts([
      [request.script ? "script's arguments" : "command", request.command.length > 0 && h("code", null, request.command.map(quoted).join(" "))],
      ["row", job.row && h("code", null, rowText(job))],
      ["user", job.user],
      ["project", job.project],
      ["queue", h("a", { href: link("jobs", { queue: job.queue }) }, job.queue)],
      ["directory", request.cwd],
      ["slots", request.max_slots ? `${request.slots} to ${request.max_slots}` : request.slots],
      ["memory", request.mem && size(request.mem)],
      ["time limit", request.time && duration(request.time)],
      ["GPUs", request.gpus || null],
      ["GPU model", request.gpu_model],
      ["GPU memory", request.gpu_mem && size(request.gpu_mem)],
      ["where", request.where],
      ["reservation", request.reservation && h("a", { href: link("reservations") }, request.reservation)],
      ["depends on", request.depend],
      ["array", request.array],
    ])),
    panel("Progress", facts([
      ["element of", job.id.includes(".") && jobLink(job.id.split(".")[0])],
      ["elements", job.counts && h("a", { href: link("jobs", { array: job.id }) }, elementCounts(job))],
      ["hosts", job.hosts.length > 0 && joined(job.hosts.map(({ name }) => hostLink(name)))],
      ["attempt", job.attempt > 1 && job.attempt],
      ["submitted", moment(job.submitted_at)],
      ["started", job.started_at && moment(job.started_at)],
      ["ended", job.ended_at && moment(job.ended_at)],
      ["ran for", ran && duration(job.run_seconds)],
      ["suspended for", job.suspended_seconds > 0 && duration(job.suspended_seconds)],
      ["CPU time", job.cpu_seconds > 0 && duration(job.cpu_seconds)],
      ["peak memory", job.peak_mem > 0 && size(job.peak_mem)],
    ])));
}

export async function jobPage(page) {
  const [job, why] = await Promise.all([get(path`jobs/${page.subject}`), get(path`jobs/${page.subject}/why`)]);
  const { you } = page.cluster;
  const isYours = you.role === "admin" || (you.role === "user" && you.user === job.user);
  return [
    h("div.heading", null,
      h("div.title", null, h("h1", null, h("span.muted", null, job.id), " ", job.name), badge(job.state)),
      isYours && buttons(job, page)),
    explanation(job, why),
    details(job),
    await Promise.all([usePanel(job, page), isYours && keptPanel(job, page), !job.counts && outputPanel(job, page)]),
  ];
}
