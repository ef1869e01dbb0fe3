// What a page fetches on the side, because it may be slow: it waits for a host, or adds up much.
// The rest of the page is shown, and stays current, meanwhile.

import { Problem, sleep } from "./api.js";
import { h } from "./dom.js";
import { clock, sentence } from "./format.js";

const WAIT_MS = 400;
const OVERDUE_MS = 3000;
const REST_PER_MS_SPENT = 5;
const LONGEST_REST_MS = 30_000;

const entries = new Map();

export const forgetAsides = () => entries.clear();

/** Has each fetched again at the next refresh. */
export function hurryAsides() {
  for (const entry of entries.values()) entry.dueAt = 0;
}

async function load(entry, fetch, restMs) {
  entry.began = performance.now();
  try {
    Object.assign(entry, { value: await fetch(), at: new Date(), error: null });
  } catch (error) {
    entry.error = error;
    if ([401, 403, 404].includes(error.status)) entry.value = undefined;
  }
  const spent = performance.now() - entry.began;
  entry.dueAt = performance.now() + (entry.error ? WAIT_MS : Math.max(restMs, Math.min(spent * REST_PER_MS_SPENT, LONGEST_REST_MS)));
  entry.loading = null;
  entry.whenLate?.();
  entry.whenLate = null;
}

/** The latest value, if there is one, and a note where it is missing or old. One that comes late refreshes the page. */
export async function aside({ subject, refresh }, name, fetch, restMs = 0) {
  // A refresh of the page before may still be under way.
  const key = `${subject} ${name}`;
  const entry = entries.get(key) ?? entries.set(key, { dueAt: 0 }).get(key);
  if (!entry.loading && performance.now() >= entry.dueAt) {
    entry.loading = load(entry, fetch, restMs);
    await Promise.race([entry.loading, sleep(WAIT_MS)]);
  }
  if (entry.loading) entry.whenLate = refresh;
  const { value, error, at, loading, began } = entry;
  if (error && !(error instanceof Problem)) throw error;
  const isOverdue = loading && performance.now() - began > OVERDUE_MS;
  const trouble = error ? sentence(error.message) : isOverdue && "Waiting for an answer.";
  if (value === undefined) return [value, h("p.empty", null, error?.message ?? "Loading…")];
  return [value, trouble && h("p.problem", null, `${trouble} This is as of ${clock(at, true)}.`)];
}
