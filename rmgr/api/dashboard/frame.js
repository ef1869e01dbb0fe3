// What is around every page: the header, the banner of an outage, and the notices that stand in for a page.

import { masters } from "./api.js";
import { h } from "./dom.js";
import { clock, sentence } from "./format.js";
import { badge, choice, joined, link, mark } from "./parts.js";

const THEMES = [["auto", "System theme"], ["light", "Light"], ["dark", "Dark"]];

function setTheme({ target }) {
  localStorage.setItem("rmgr.theme", (document.documentElement.dataset.theme = target.value));
}

export function header({ sections, section, cluster, trouble, signOut }) {
  const you = cluster?.you.user && cluster.you;
  const [status, word] = trouble ? ["unavail", "offline"] : ["ok", "live"];
  return [
    h("a.brand", { href: link("hosts") }, h("img", { src: "dashboard/icon.svg", alt: "" }), "rmgr",
      cluster && cluster.name !== "rmgr" && h("span.muted", null, cluster.name)),
    h("nav", { "aria-label": "Sections" }, [...sections].map(([name, { title }]) =>
      h("a", { href: link(name), "aria-current": name === section && "page" }, title))),
    // On a narrow screen the account is behind this button, and on a wide one it is always shown.
    h("button.menu", { popovertarget: "account", "aria-label": "Account" }, cluster && mark(status), "⋮"),
    h("div.account", { id: "account", popover: true },
      cluster && h("span", { id: "liveness" }, badge(status, word)),
      choice({ "aria-label": "Theme", value: document.documentElement.dataset.theme, onchange: setTheme }, THEMES),
      you && [h("span", { id: "you" }, you.user, " ", h("span.muted", null, you.role)), h("button", { onclick: signOut }, "Sign out")]),
  ];
}

export function outage(trouble, asOf) {
  const others = masters.all.filter((url) => /^https?:\/\//.test(url) && url !== masters.own && url !== location.origin);
  return [
    `${sentence(trouble.message)} Trying again${asOf ? `; this is as of ${clock(asOf, true)}` : ""}.`,
    others.length > 0 && [" Or go on at ", joined(others.map((url) => h("a", { href: `${url}/${location.hash}` }, url))), "."],
  ];
}

export const notice = (title, ...content) => h("section.panel.notice", { key: title }, h("h1", null, title), content);

export function signInNotice(why) {
  return notice("Sign in",
    why && h("p.problem", null, sentence(why)),
    h("p", null, "Run this in a terminal on any host of the cluster, and open the link that it prints:"),
    h("pre", null, "rmgr dashboard"));
}
