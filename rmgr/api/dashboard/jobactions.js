// The buttons of a job, and what may be said once the master has answered.

import { actionButton, partly } from "./actions.js";
import { path } from "./api.js";
import { h } from "./dom.js";
import { count, plural, words } from "./format.js";
import { LIVE, elementCounts } from "./jobs.js";

const has = ({ reasons }, ...codes) => reasons.some(({ code }) => codes.includes(code));
const nameOf = ({ id, counts }) => `${counts ? "array" : "job"} ${id}`;

const OUTCOMES = {
  suspend(job) {
    const moving = job.counts ? job.counts.running + job.counts.unknown : 0;
    if (moving) return partly(`${nameOf(job)} is to be suspended, but ${plural(moving, "element")} may still be running`);
    if (has(job, "suspending") || ["running", "unknown"].includes(job.state)) {
      return partly(`${nameOf(job)} may still be running: its host has not confirmed that it is suspended`);
    }
    return job.state === "pending" ? `${nameOf(job)} will not start until it is resumed` : `${nameOf(job)} is suspended`;
  },
  resume(job) {
    if (has(job, "resuming") || job.state === "unknown") return partly(`${nameOf(job)} may still be suspended: its host has not confirmed`);
    return job.state === "suspended" ? partly(`${nameOf(job)} stays suspended: ${words(job.reasons)}`) : `${nameOf(job)} is resumed`;
  },
  hold: (job) => (job.counts ? `the elements of ${nameOf(job)} that wait are held` : `${nameOf(job)} is held`),
  release: (job) => `${nameOf(job)} is released`,
  kill: (job) => partly(`${nameOf(job)} is to be ended, and has not ended yet`),
};

function killPrompt(job) {
  if (!job.counts) return `Kill job ${job.id}?`;
  const [unfinished, all] = [LIVE, Object.keys(job.counts)].map((states) => states.reduce((sum, state) => sum + job.counts[state], 0));
  return `Kill array ${job.id}? This ends ${count(unfinished)} of its ${plural(all, "element")}: ${elementCounts(job, LIVE)}.`;
}

export function buttons(job, { act }) {
  function press(verb, title) {
    if (verb === "kill" && !confirm(killPrompt(job))) return;
    const outcome = (now) => (now.finished ? `${nameOf(now)} ${now.state === "failed" ? "has failed" : `is ${now.state}`}` : OUTCOMES[verb](now));
    act(`${title} ${nameOf(job)}`, ["POST", path`jobs/${job.id}/${verb}`, { query: { wait: verb === "kill" ? 2 : null } }], outcome);
  }

  // A button and its opposite have one key, so that it keeps the focus.
  const button = (key, verb, kind) => {
    const title = verb[0].toUpperCase() + verb.slice(1);
    return actionButton({ key, class: kind, onclick: ({ currentTarget }) => currentTarget.ariaDisabled || press(verb, title) }, title);
  };
  const waits = job.counts ? job.counts.pending > 0 : job.state === "pending" && !job.hosts.length;
  return !job.finished && h("div.controls", null,
    (job.held || waits) && button("hold", job.held ? "release" : "hold"),
    button("suspend", has(job, "user") ? "resume" : "suspend"),
    button("kill", "kill", "danger"));
}
