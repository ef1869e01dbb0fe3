// Requests to the master, and the session that they carry.

// Not a cookie, which the browser would also send to every other port of the master's machine.
const SESSION = "rmgr.session";
const PATIENCE_MS = 30_000;
const SIGN_OUT_MS = 5000;

export class Problem extends Error {
  constructor(status, detail, code) {
    super(detail);
    Object.assign(this, { status, code });
  }

  get isOutage() {
    return this.status === 0 || this.status >= 502;
  }
}

/** The addresses of all the cluster's masters, as this one last gave them, and its own among them. */
export const masters = { all: [], own: null };

export const session = () => localStorage.getItem(SESSION);
export const forgetSession = () => localStorage.removeItem(SESSION);

/** Calls back when another tab signs in or out. */
export const onSessionChange = (callback) => addEventListener("storage", ({ key }) => [SESSION, null].includes(key) && callback());

/** Whether the master is known to refuse that session from now on. */
export function revoke(token) {
  return send("DELETE", "dashboard/sessions/-", { token, patience: SIGN_OUT_MS }).then(() => true, ({ status }) => status === 401);
}

export async function signIn(code) {
  const { body } = await send("POST", "dashboard/sessions", { body: { code }, token: null });
  if (session()) revoke(session());
  localStorage.setItem(SESSION, body.token);
}

/** A tag for templates: path`hosts/${name}/lock`. */
export function path(pieces, ...values) {
  return String.raw(pieces, ...values.map(encodeURIComponent));
}

export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** The reply's headers, and its body as `json`, `text` or `blob`. A patience of null has no end. */
export async function send(method, route, { query = {}, body, headers, as = "json", token = session(), patience = PATIENCE_MS } = {}) {
  let response;
  try {
    response = await fetch(`v1/${route}${queryString(query)}`, {
      method,
      headers: { ...headers, ...(token && { Authorization: `Bearer ${token}` }), ...(body && { "Content-Type": "application/json" }) },
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal: patience && AbortSignal.timeout(patience),
    });
    masters.all = response.headers.get("Rmgr-Masters")?.split(",").filter(Boolean) ?? masters.all;
    if (response.ok) return { headers: response.headers, body: await response[as]() };
  } catch ({ name }) {
    throw new Problem(0, name === "TimeoutError" ? "the master is not answering" : "the master is out of reach");
  }
  const problem = await response.json().catch(() => ({}));
  throw new Problem(response.status, problem.detail ?? `the reply was ${response.status}`, problem.code);
}

export async function get(route, query) {
  return (await send("GET", route, { query })).body;
}

/** Follows the pages, to their end or until it has `enough` items. */
export async function getPages(route, query, enough = Infinity) {
  const found = { items: [], next: query?.cursor, damaged: 0 };
  do {
    const limit = enough === Infinity ? query?.limit : enough - found.items.length;
    const page = await get(route, { ...query, limit, cursor: found.next });
    found.items.push(...page.items);
    found.damaged += page.damaged;
    found.next = page.next;
  } while (found.next !== null && found.items.length < enough);
  return found;
}

export const getAll = async (route, query) => (await getPages(route, query)).items;

export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
