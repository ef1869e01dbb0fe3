// Building elements, and updating the page in place so that focus, selection and typing survive a refresh.
// Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "text", "circle", "defs", "pattern"]);

/**
 * `h("a.pill.wide", {href}, "text")`. Null and false are left out; `on...` and `value` are properties.
 * `key` tells it from its siblings from one refresh to the next; by default its id, address or name does.
 */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const { key, ...given } = attributes ?? {};
  element.identity = `${selector} ${key ?? given.id ?? given.href ?? given.name ?? ""}`;
  element.properties = {};
  for (const [name, value] of Object.entries(given)) {
    if (value === null || value === undefined || value === false) continue;
    if (name === "class") classes.push(value);
    // A handler that happened to return false would cancel its event.
    else if (name.startsWith("on")) element.properties[name] = (event) => void value(event);
    else if (name === "value") element.properties[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const node of nodes(children)) element.append(node);
  return Object.assign(element, element.properties);
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

const identityOf = (node) => node.identity ?? node.nodeName;

/** Makes `parent` hold `children`, keeping the nodes that it can. */
export function patch(parent, ...children) {
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) spare.get(identityOf(node))?.push(node) ?? spare.set(identityOf(node), [node]);
  const wanted = nodes(children).map((fresh) => {
    const old = spare.get(identityOf(fresh))?.pop();
    return old ? update(old, fresh) : fresh;
  });
  for (const unused of spare.values()) for (const node of unused) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    // A node that is moved loses the focus, so the others move around that one.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Whether someone has scrolled back in a `data-follow` element, or is selecting its text. */
export function isBeingRead(log) {
  const selection = getSelection();
  return log.scrollHeight - log.scrollTop - log.clientHeight > 8 || log.matches(":active") ||
    (!selection.isCollapsed && selection.containsNode(log, true));
}

/** Replaces only what differs, since a selection within what is replaced is lost. */
function retype(node, text) {
  const [old, most] = [node.data, Math.min(node.length, text.length)];
  let [head, tail] = [0, 0];
  while (head < most && old[head] === text[head]) head++;
  while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) retype(old, fresh.data);
    return old;
  }
  const follows = old.hasAttribute("data-follow");
  if (follows && isBeingRead(old)) return old;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const name of fresh.getAttributeNames()) {
    if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  patch(old, [...fresh.childNodes]);
  for (const name in { ...old.properties, ...fresh.properties }) {
    // An unchanged value is not set again, which would wipe out what is being typed.
    if (old.properties[name] !== fresh.properties[name]) old[name] = fresh.properties[name] ?? null;
  }
  old.properties = fresh.properties;
  if (follows) old.scrollTop = old.scrollHeight;
  return old;
}

/** Scrolls each `data-follow` element that is new in `parent` to its end. */
export function beginFollowing(parent) {
  for (const log of parent.querySelectorAll("[data-follow]")) {
    if (!log.isFollowed) Object.assign(log, { isFollowed: true, scrollTop: log.scrollHeight });
  }
}
