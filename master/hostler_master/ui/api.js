// Every request to the master. A failure becomes an ApiError, whose message is ready to show.

import { parseExactly } from "./parts/exact-json.js";

// From this file's own address, so that the page works under any prefix that a proxy gives it.
export const BASE = new URL("../", import.meta.url);
export const SILENT = "The master does not answer";

const KEY_ITEM = `key ${BASE.pathname}`;
const READ_SECONDS = 15;
const MAX_SLOW = 3; // of a browser's six connections, so that live updates always have one
const waitingForTurn = [];
let slowRequests = 0;

export class ApiError extends Error {
  /** `status` is 0 if the answer was not the master's. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const storedKey = () => sessionStorage.getItem(KEY_ITEM) ?? "";
export const storeKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

/** What was pasted, without what tends to come with it. Throws if no header could hold it. */
export function keyIn(typed) {
  const key = typed
    .trim()
    .replace(/^(["'])(.*)\1$/, "$2")
    .replace(/^bearer\s+/i, "");
  if (/^[!-~]+$/.test(key)) return key;
  throw new ApiError("This is not a key: it has a space, or a character that no key has. Copy it again.");
}

/** crypto.randomUUID is missing on plain HTTP. */
const newIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/**
 * Gives the Response if it is a success. `body` is JSON text.
 * A browser sends a request again by itself if its connection is cut. With `once`, the repeat does not run.
 */
export async function send(method, path, { query = {}, body, key = storedKey(), signal, once } = {}) {
  const url = new URL(path, BASE);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== ""));
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), "Content-Type": "application/json" };
  if (once) headers["Idempotency-Key"] = newIdempotencyKey();
  const response = await translated(fetch(url, { method, headers, body, signal, cache: "no-store" }));
  if (response.ok) return response;
  const message = errorIn(await jsonOf(response).catch(() => null));
  if (response.headers.has("x-hostler-node")) {
    throw new ApiError(message || `The model's server answered ${response.status}.`, response.status);
  }
  throw message ? new ApiError(message, response.status) : notFromTheMaster(response);
}

const notFromTheMaster = ({ status }) =>
  new ApiError(`${SILENT}: something in front of it replied with ${status}.`);

/** Turns a broken connection or a timeout into an ApiError. The caller's own abort stays as it is. */
export async function translated(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(`${SILENT}.`);
  }
}

export async function jsonOf(response, parse = JSON.parse) {
  const text = await translated(response.text());
  try {
    return parse(text);
  } catch {
    throw notFromTheMaster(response);
  }
}

/** The message of an error body, which may be a backend's own. */
export function errorIn(reply) {
  const error = reply?.error?.message ?? reply?.error ?? reply?.detail;
  return typeof error === "string" ? error : error && JSON.stringify(error);
}

export async function get(route, query, key) {
  const signal = AbortSignal.timeout(READ_SECONDS * 1000);
  return jsonOf(await send("GET", `router/v1/${route}`, { query, key, signal }));
}

export async function change(method, route, body, query) {
  const options = { body: body && JSON.stringify(body), query, once: true };
  return jsonOf(await send(method, `router/v1/${route}`, options));
}

/** Runs work that may hold a connection for long. Past MAX_SLOW at once, it waits for its turn. */
export async function slowly(work) {
  if (slowRequests < MAX_SLOW) slowRequests += 1;
  else await new Promise((resolve) => waitingForTurn.push(resolve));
  try {
    return await work();
  } finally {
    if (waitingForTurn.length) waitingForTurn.shift()();
    else slowRequests -= 1;
  }
}

/** For the routes of tools, whose numbers belong to others. */
export function postExactly(path, body, options = {}) {
  return slowly(async () => {
    const response = await send("POST", path, { ...options, body: JSON.stringify(body) });
    const reply = await jsonOf(response, parseExactly);
    if (reply.error) throw new ApiError(errorIn(reply), response.status);
    return reply;
  });
}

/** Keeps the last cursor of each master, as a proxy may send each request to another. */
export class Cursors {
  static MAX_MASTERS = 8;
  #byMaster = new Map();

  /** Returns the master that gave it. */
  note(cursor) {
    const [master] = cursor.split("-");
    this.#byMaster.delete(master);
    this.#byMaster.set(master, cursor);
    if (this.#byMaster.size > Cursors.MAX_MASTERS) this.#byMaster.delete(this.#byMaster.keys().next().value);
    return master;
  }

  has(master) {
    return this.#byMaster.has(master);
  }

  toString() {
    return [...this.#byMaster.values()].join();
  }
}
