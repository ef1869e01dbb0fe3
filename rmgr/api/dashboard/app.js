// The address, signing in and out, and refreshing.
//
// A page is an async function of {cluster, subject, query, go, act, refresh} that fetches what it shows and returns its nodes.

import { act, markActions, noteMastersTime, partly, say } from "./actions.js";
import { Problem, forgetSession, get, masters, onSessionChange, revoke, session, signIn } from "./api.js";
import { forgetAsides, hurryAsides } from "./aside.js";
import { beginFollowing, h, patch } from "./dom.js";
import { header, notice, outage, signInNotice } from "./frame.js";
import { gpusPage } from "./gpus.js";
import { hostPage } from "./host.js";
import { hostsPage } from "./hosts.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { ownerPage } from "./owner.js";
import { empty, hideTip, link } from "./parts.js";
import { queuesPage } from "./queues.js";
import { reservationsPage } from "./reservations.js";
import { usagePage } from "./usage.js";

const SECTIONS = new Map([
  ["hosts", { title: "Hosts", all: hostsPage, one: hostPage, views: new Map([["owner", ownerPage]]) }],
  ["jobs", { title: "Jobs", all: jobsPage, one: jobPage }],
  ["gpus", { title: "GPUs", all: gpusPage }],
  ["queues", { title: "Queues", all: queuesPage }],
  ["reservations", { title: "Reservations", all: reservationsPage }],
  ["usage", { title: "Usage", all: usagePage }],
]);
const LEAST_PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 15_000;
// A page that is slow to fetch is fetched less often, so that it takes a small share of the master's time.
const PAUSE_PER_MS_SPENT = 15;
// Whatever the page's pace, the master is asked for its summary this often, and is given this long to answer.
const PULSE_MS = 2500;
const SILENCE_MS = 3000;
// For so long after a move, the old page may stay.
const MOVE_MS = 300;

const [top, banner, main] = ["top", "banner", "main"].map((id) => document.getElementById(id));
let cluster = null;
let trouble = null;
// The address that is shown, and as of when. A notice in a page's place has no time.
let shown = {};
let whySignedOut = null;
let [turn, asking, askedAt] = [0, 0, 0];
let refreshTimer;

function address() {
  const [, given, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const place = given || "hosts";
  const [section, subject = "", view] = place.split("/");
  // Unlike decodeURIComponent, this takes a mistyped address without throwing.
  const decoded = new URLSearchParams(`subject=${subject}`).get("subject");
  return { place, search, section, subject: decoded, view, query: Object.fromEntries(new URLSearchParams(search)) };
}

const isShown = ({ place, search }) => shown.at && place === shown.place && search === shown.search;

function go(changes) {
  const { place, query } = address();
  location.hash = link(place, { ...query, ...changes });
}

function show({ place, search, query }, nodes, at = null) {
  const moved = place !== shown.place || query.cursor !== shown.cursor;
  if (place !== shown.place) patch(main);
  patch(main, nodes);
  if (moved && shown.place) {
    hideTip();
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  shown = { place, search, cursor: query.cursor, at };
  main.ariaBusy = null;
  beginFollowing(main);
  markActions();
}

function showFrame(newTrouble) {
  const where = address();
  trouble = newTrouble;
  if (trouble && !isShown(where)) show(where, notice("Nothing to show yet", h("p", null, "This page comes when the master answers.")));
  patch(top, header({ sections: SECTIONS, section: where.section, cluster, trouble, signOut }));
  patch(banner, trouble && outage(trouble, shown.at));
  document.title = [where.subject || SECTIONS.get(where.section)?.title, cluster?.name ?? "rmgr"].filter(Boolean).join(" · ");
}

async function askMaster() {
  const [token, silence] = [session(), setTimeout(() => showFrame(new Problem(0, "the master is not answering")), SILENCE_MS)];
  asking++;
  try {
    const found = await get("cluster");
    noteMastersTime(found.now);
    masters.own = found.url;
    if (token === session()) cluster = found;
    return found;
  } finally {
    clearTimeout(silence);
    [asking, askedAt] = [asking - 1, performance.now()];
  }
}

async function content({ section, subject, view, query }) {
  const [token, pages] = [session(), SECTIONS.get(section)];
  try {
    const cluster = await askMaster();
    const page = view ? pages?.views?.get(view) : pages?.[subject ? "one" : "all"];
    if (!page) throw new Problem(404, "there is no such page");
    return await page({ cluster, subject, query, go, refresh, act: (...change) => act(...change, refreshAll) });
  } catch (error) {
    if (!(error instanceof Problem) || error.isOutage || error.status === 429) throw error;
    if (error.status !== 401) return notice("Nothing to show", h("p.problem", null, error.message));
    if (token && token === session()) {
      forgetSession();
      forgetAsides();
      [cluster, whySignedOut] = [null, error.message];
    }
    return signInNotice(whySignedOut);
  }
}

async function refresh() {
  const [mine, began, where] = [++turn, performance.now(), address()];
  clearTimeout(refreshTimer);
  refreshTimer = null;
  const [nodes, failure] = await content(where).then((nodes) => [nodes, null], (error) => [null, error]);
  if (mine !== turn) return;
  if (nodes) show(where, nodes, new Date());
  showFrame(failure);
  const pause = failure ? 0 : Math.min((performance.now() - began) * PAUSE_PER_MS_SPENT, LONGEST_PAUSE_MS);
  refreshTimer = setTimeout(() => document.hidden || refresh(), Math.max(pause, LEAST_PAUSE_MS));
  if (failure && !(failure instanceof Problem)) console.error(failure);
}

function refreshAll() {
  hurryAsides();
  return refresh();
}

async function pulse() {
  if (document.hidden || !cluster || asking || performance.now() - askedAt < PULSE_MS) return;
  const failure = await askMaster().then(() => null, (error) => error);
  if (failure?.isOutage) showFrame(failure);
  else if ((failure || trouble) && refreshTimer) refresh();
}

/** Nothing of the last user's may stay, even in a hidden tab or while the master is away. */
function changeUser() {
  cluster = whySignedOut = null;
  forgetAsides();
  show(address(), session() ? empty("Loading…") : signInNotice(), new Date());
  showFrame(null);
  refresh();
}

async function signOut() {
  const token = session();
  forgetSession();
  document.getElementById("account").togglePopover(false);
  changeUser();
  if (await revoke(token)) say("You are signed out");
  else say(...partly("This browser is signed out, but the master has not confirmed. rmgr dashboard --revoke all makes sure."));
}

async function arrive() {
  const code = location.hash.match(/^#sign-in=(.*)$/)?.[1];
  if (code !== undefined) {
    history.replaceState(null, "", link("hosts"));
    show(address(), empty("Signing in…"));
    whySignedOut = await signIn(code).then(() => null, (error) => error.message);
    if (whySignedOut && session()) say(whySignedOut, "failed");
  }
  const where = address();
  if (where.place !== shown.place || code !== undefined) forgetAsides();
  const slow = setTimeout(() => {
    if (trouble || isShown(address())) return;
    if (address().place === shown.place) main.ariaBusy = "true";
    else show(address(), empty("Loading…"));
  }, MOVE_MS);
  showFrame(trouble);
  await refresh();
  if (isShown(address())) clearTimeout(slow);
}

document.getElementById("skip").onclick = () => main.focus();
document.addEventListener("visibilitychange", () => void (document.hidden || refresh()));
document.addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("hashchange", arrive);
onSessionChange(changeUser);
setInterval(pulse, 500);
arrive();
