// The end of a job's output. It follows the job, except while someone scrolls back in it or selects from it.

import { path, send } from "./api.js";
import { aside } from "./aside.js";
import { h, isBeingRead } from "./dom.js";
import { size } from "./format.js";
import { empty } from "./parts.js";

const TAIL_BYTES = 64 * 1024;

/** As a terminal would leave it: no colour codes, and a progress bar's last state. */
function readable(text) {
  const lines = text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

async function fetchTail(id, stream) {
  const { body, headers } = await send("GET", path`jobs/${id}/logs`, { query: { stream, offset: -TAIL_BYTES }, as: "text" });
  return { text: readable(body), bytes: Number(headers.get("Rmgr-Size")) };
}

export async function outputPanel(job, page) {
  const stream = page.query.stream === "stderr" ? "stderr" : "stdout";
  const [tail, note] = await aside(page, stream, () => fetchTail(job.id, stream));
  const log = document.getElementById(stream);
  const isPaused = tail && log && isBeingRead(log) && log.textContent !== tail.text;

  function follow() {
    getSelection().removeAllRanges();
    log.scrollTop = log.scrollHeight;
    log.focus({ preventScroll: true });
    page.refresh();
  }

  const chip = (name) => h("button.chip", { key: name, "aria-pressed": String(name === stream), onclick: () => page.go({ stream: name }) }, name);
  return h("section.panel", { id: "output" },
    h("div.between.caption.steady", null, h("h2", null, "Output"),
      h("div.chips", null,
        isPaused && h("button.chip", { key: "follow", onclick: follow }, "Paused; show the latest"),
        job.request.stderr && [chip("stdout"), chip("stderr")])),
    tail && (tail.text ? h("pre.output", { id: stream, tabindex: 0, "data-follow": true }, tail.text) : empty("No output.")),
    note,
    tail?.bytes > TAIL_BYTES && h("p.muted", null, `The last ${size(TAIL_BYTES)} of ${size(tail.bytes)}. `, h("code", null, `rmgr logs ${job.id}`), " prints it all."));
}
