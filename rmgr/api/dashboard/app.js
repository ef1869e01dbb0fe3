// The frame around every page: signing in, the address, and refreshing.
//
// A page is an async function of {cluster, subject, query, go, act} that fetches what it shows and returns its nodes.

import { Problem, get, hasSession, signIn, signOut } from "./api.js";
import { h, patch } from "./dom.js";
import { clock, sentence } from "./format.js";
import { hostPage } from "./host.js";
import { hostsPage } from "./hosts.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { badge, choice, hideTip, link } from "./parts.js";
import { queuesPage } from "./queues.js";

const SECTIONS = new Map([
  ["hosts", { title: "Hosts", all: hostsPage, one: hostPage }],
  ["jobs", { title: "Jobs", all: jobsPage, one: jobPage }],
  ["queues", { title: "Queues", all: queuesPage }],
]);
const LEAST_PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 15_000;
// A page that is slow to fetch is fetched less often, so that it takes a small share of the master's time.
const PAUSE_PER_MS_SPENT = 15;
const TOAST_MS = 8000;

const [top, banner, main, toast] = ["top", "banner", "main", "toast"].map((id) => document.getElementById(id));
let cluster = null;
let shown = { place: null, at: null };
let whySignedOut = null;
let turn = 0;
let refreshTimer, toastTimer;

function address() {
  const [, place, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [section, subject = ""] = (place || "hosts").split("/");
  // Unlike decodeURIComponent, this takes a mistyped address without throwing.
  const decoded = new URLSearchParams(`subject=${subject}`).get("subject");
  return { place: place || "hosts", section, subject: decoded, query: Object.fromEntries(new URLSearchParams(search)) };
}

function go(changes) {
  const { place, query } = address();
  location.hash = link(place, { ...query, ...changes });
}

function say(text, failed = false) {
  patch(toast, h("p", null, badge(failed ? "failed" : "done", ""), text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(toast), TOAST_MS);
}

/** Runs a change that returns what to tell the user. */
async function act(change) {
  try {
    say(await change());
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    say(error.message, true);
  }
  await refresh();
}

function setTheme({ target }) {
  localStorage.setItem("rmgr.theme", (document.documentElement.dataset.theme = target.value));
}

function leave() {
  signOut();
  cluster = whySignedOut = null;
  refresh();
}

function header(section, live) {
  const tabs = [...SECTIONS].map(([name, { title }]) =>
    h("a", { href: link(name), "aria-current": name === section && "page" }, title));
  const themes = [["auto", "System theme"], ["light", "Light"], ["dark", "Dark"]];
  const you = cluster?.you.user && cluster.you;
  return [
    h("a.brand", { href: link("hosts") }, h("img", { src: "dashboard/icon.svg", alt: "" }), "rmgr",
      cluster && cluster.name !== "rmgr" && h("span.muted", null, cluster.name)),
    h("nav", { "aria-label": "Sections" }, tabs),
    h("div.account", null,
      h("span", null, cluster && (live ? badge("ok", "live") : badge("unavail", "offline"))),
      choice({ "aria-label": "Theme", value: document.documentElement.dataset.theme, onchange: setTheme }, themes),
      you && [h("span", { id: "you" }, you.user, " ", h("span.muted", null, you.role)), h("button", { onclick: leave }, "Sign out")]),
  ];
}

function signInNotice() {
  return h("section.panel.notice", null,
    h("h1", null, "Sign in"),
    whySignedOut && h("p.problem", null, sentence(whySignedOut)),
    h("p", null, "Run this in a terminal on any host of the cluster, and open the link that it prints:"),
    h("pre", null, "rmgr dashboard"));
}

async function content({ section, subject, query }) {
  try {
    cluster = await get("cluster");
    const page = SECTIONS.get(section)?.[subject ? "one" : "all"];
    if (!page) throw new Problem(404, "there is no such page");
    return await page({ cluster, subject, query, go, act });
  } catch (error) {
    if (!(error instanceof Problem) || error.isOutage) throw error;
    if (error.status !== 401) {
      return h("section.panel.notice", null, h("h1", null, "Nothing to show"), h("p.problem", null, error.message));
    }
    if (hasSession()) {
      signOut();
      [cluster, whySignedOut] = [null, error.message];
    }
    return signInNotice();
  }
}

function show(place, nodes) {
  const moved = place !== shown.place;
  if (moved) patch(main);
  patch(main, nodes);
  if (moved && shown.place) {
    hideTip();
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  shown = { place, at: new Date() };
  for (const log of main.querySelectorAll("[data-follow]")) if (!log.scrolledBack) log.scrollTop = log.scrollHeight;
}

async function refresh() {
  const [mine, began, where] = [++turn, performance.now(), address()];
  clearTimeout(refreshTimer);
  const [nodes, failure] = await content(where).then((nodes) => [nodes, null], (error) => [null, error]);
  if (mine !== turn) return;
  if (nodes) show(where.place, nodes);
  patch(top, header(where.section, !failure));
  patch(banner, failure && `${sentence(failure.message)} Trying again${shown.at ? `; this is as of ${clock(shown.at, true)}` : ""}.`);
  document.title = [where.subject || SECTIONS.get(where.section)?.title, cluster?.name ?? "rmgr"].filter(Boolean).join(" · ");
  const pause = Math.min(Math.max((performance.now() - began) * PAUSE_PER_MS_SPENT, LEAST_PAUSE_MS), LONGEST_PAUSE_MS);
  refreshTimer = setTimeout(() => document.hidden || refresh(), pause);
  if (failure && !(failure instanceof Problem)) console.error(failure);
}

async function arrive() {
  const code = location.hash.match(/^#sign-in=(.*)$/)?.[1];
  if (code !== undefined) {
    history.replaceState(null, "", link("hosts"));
    whySignedOut = await signIn(code).then(() => null, (error) => error.message);
    if (whySignedOut && hasSession()) say(whySignedOut, true);
  }
  await refresh();
}

document.getElementById("skip").onclick = () => main.focus();
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("hashchange", arrive);
arrive();
