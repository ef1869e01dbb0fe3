// Building elements, and updating the page in place so that focus, selection and typing survive a refresh.
// Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "text", "circle", "defs", "pattern"]);

/** `h("a.pill.wide", {href}, "text")`. Null and false are left out; `on...` and `value` are properties. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.properties = {};
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === null || value === undefined || value === false) continue;
    if (name === "class") classes.push(value);
    else if (name.startsWith("on") || name === "value") element.properties[name] = value;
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

/** Makes `parent` hold `children`, keeping the nodes that it can. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  wanted.forEach((node, i) => (present[i] ? update(present[i], node) : parent.append(node)));
  for (const node of present.slice(wanted.length)) node.remove();
}

function update(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
    old.replaceWith(fresh);
  } else if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else {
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
  }
}
