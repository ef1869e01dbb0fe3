// Changes: one at a time, made at most once, and reported only as far as their fate is known.

import { Problem, send, sleep } from "./api.js";
import { h, patch } from "./dom.js";
import { mark } from "./parts.js";

// The master begins no change later than this after the press, so one that it has not made by then is never made.
const DEADLINE_SECONDS = 10;
const RETRY_MS = 1000;
// A button that has just turned into its opposite takes no second press.
const REST_MS = 700;
const QUICK_MS = 400;
const TOAST_MS = 8000;

const toast = document.getElementById("toast");
let toastTimer;
let masterAheadMs = 0;
let isActing = false;

export const noteMastersTime = (now) => (masterAheadMs = Date.parse(now) - Date.now());

/** `tone` is a mark's class. A note that something is `pending` stays until the next. */
export function say(text, tone = "done") {
  patch(toast, text && h("p", { class: tone }, mark(tone), text));
  clearTimeout(toastTimer);
  if (tone !== "pending") toastTimer = setTimeout(() => patch(toast), tone === "done" ? TOAST_MS : 2 * TOAST_MS);
}

/** What an action returns when it has been accepted, but is not yet or not wholly so. */
export const partly = (text) => [text, "busy"];

export const actionButton = (attributes, text) => h("button", { type: "button", "data-action": true, ...attributes }, text);

/** Not `disabled`, which would take the focus away. */
export function markActions() {
  for (const button of document.querySelectorAll("[data-action]")) button.ariaDisabled = isActing ? "true" : null;
}

/** Asks until a master says what became of it. The key makes a repeat harmless. */
async function deliver(what, method, route, options) {
  const headers = {
    "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-"),
    "Rmgr-Deadline": Math.ceil((Date.now() + masterAheadMs) / 1000) + DEADLINE_SECONDS,
  };
  for (let inDoubt = false; ; inDoubt = true) {
    try {
      return (await send(method, route, { ...options, headers })).body;
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      if (!error.isOutage) {
        error.isUncertain = error.status === 500 || (inDoubt && error.code !== "too_late");
        throw error;
      }
    }
    say(`${what}: not known to be done or not done. Asking again…`, "pending");
    await sleep(RETRY_MS);
  }
}

/** Makes the change `[method, route, options]`, and says what `outcome` makes of the reply. */
export async function act(what, request, outcome, refresh) {
  if (isActing) return;
  isActing = true;
  markActions();
  const rest = sleep(REST_MS);
  const slow = setTimeout(() => say(`${what}: waiting for an answer…`, "pending"), QUICK_MS);
  try {
    const reply = await deliver(what, ...request).finally(() => clearTimeout(slow));
    say(...[outcome(reply)].flat());
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    if (error.isUncertain) say(...partly(`${what}: it may or may not have been done; ${error.message}`));
    else say(`${what}: ${error.message}`, "failed");
  } finally {
    await Promise.all([refresh(), rest]);
    isActing = false;
    markActions();
  }
}

// The second click of a double click, and a key that is held down, would land on whatever the first one put there.
function ignoreRepeat(event) {
  const isRepeat = event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
  if (!isRepeat || !event.target.closest(event.type === "click" ? "button, a" : "button, a, input")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["click", "keydown"]) document.addEventListener(type, ignoreRepeat, true);
