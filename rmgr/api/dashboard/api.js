// Requests to the master, and the session that they carry.

// Not a cookie, which the browser would also send to every other port of the master's machine.
const SESSION = "rmgr.session";
const PATIENCE_MS = 30_000;

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }

  get isOutage() {
    return this.status === 0 || this.status >= 502;
  }
}

export const hasSession = () => localStorage.getItem(SESSION) !== null;
export const signOut = () => localStorage.removeItem(SESSION);

export async function signIn(code) {
  const response = await send("POST", "dashboard/sessions", { body: { code }, token: null });
  localStorage.setItem(SESSION, (await response.json()).token);
}

/** A tag for templates: path`hosts/${name}/lock`. */
export function path(pieces, ...values) {
  return String.raw(pieces, ...values.map(encodeURIComponent));
}

export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export async function send(method, route, { query = {}, body, token = localStorage.getItem(SESSION) } = {}) {
  let response;
  try {
    response = await fetch(`v1/${route}${queryString(query)}`, {
      method,
      headers: { ...(token && { Authorization: `Bearer ${token}` }), ...(body && { "Content-Type": "application/json" }) },
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
  } catch {
    throw new Problem(0, "the master is out of reach");
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `the reply was ${response.status}` }));
  throw new Problem(response.status, problem.detail);
}

export async function get(route, query) {
  return (await send("GET", route, { query })).json();
}

export async function getAll(route, query) {
  const items = [];
  let cursor = null;
  do {
    const page = await get(route, { ...query, cursor });
    items.push(...page.items);
    cursor = page.next;
  } while (cursor !== null);
  return items;
}
