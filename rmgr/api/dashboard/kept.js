// The files that a job kept, to download.

import { say } from "./actions.js";
import { Problem, get, getAll, path, send } from "./api.js";
import { aside } from "./aside.js";
import { h } from "./dom.js";
import { count, plural, size } from "./format.js";
import { empty, panel, table } from "./parts.js";

const MOST_ROWS = 200;
// The browser holds the whole file before it saves it.
const MOST_BYTES = 2 ** 30;
const KEEP_BLOB_MS = 60_000;

async function download(job, file) {
  const name = file.path.split("/").at(-1);
  say(`Downloading ${name}…`, "pending");
  try {
    const { body } = await send("GET", path`jobs/${job.id}/kept/${file.id}`, { as: "blob", patience: null });
    // A blob's address has this page's origin, so it gets a type that no browser shows.
    const href = URL.createObjectURL(new Blob([body], { type: "application/octet-stream" }));
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), KEEP_BLOB_MS);
    say(`${name} is ready to save`);
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    say(`${name} was not downloaded: ${error.message}`, "failed");
  }
}

function fileTable(job, files) {
  const button = (file) => (file.size > MOST_BYTES
    ? h("span.muted", null, `over ${size(MOST_BYTES)}`)
    : h("button", { "aria-label": `Download ${file.path}`, onclick: () => download(job, file) }, "Download"));
  return table("Kept files", [
    ["File", (file) => h("code", null, file.path), "lead wraps"],
    job.hosts.length > 1 && ["Host", ({ host }) => host],
    ["Size", (file) => size(file.size), "number"],
    ["Save", button, "lead number"],
  ], files.slice(0, MOST_ROWS), ({ id, host }) => `${host} ${id}`);
}

export async function keptPanel(job, page) {
  if (!job.request.keep?.length || job.counts) return null;
  const [saved, note] = await aside(page, "files", () => get(path`jobs/${job.id}/files`));
  if (!saved) return panel("Kept files", note);
  // A snapshot never changes, so its listing is fetched once.
  const snapshots = Object.values(saved.kept).map(({ snapshot }) => snapshot).join(" ");
  const [files, listingNote] = snapshots ? await aside(page, `kept ${snapshots}`, () => getAll(path`jobs/${job.id}/kept`), Infinity) : [[]];
  return panel("Kept files",
    note, listingNote,
    files?.length === 0 && empty(job.finished ? "None." : "None yet. They are saved when it ends."),
    files?.length > 0 && [
      fileTable(job, files),
      h("p.muted", null,
        files.length > MOST_ROWS ? `The first ${MOST_ROWS} of ${count(files.length)} files` : plural(files.length, "file"),
        `, from attempt ${saved.kept_by}. `, h("code", null, `rmgr fetch ${job.id}`), " writes them all."),
    ],
    !job.finished && saved.notes.map((text) => h("p.muted", null, text)));
}
