// Changes to the cluster, and what the page says when one is refused.

import { Cursors, get, send } from "./api.js";
import { cluster } from "./cluster.js";
import { dismiss, notify } from "./parts/notices.js";
import { repeat } from "./parts/repeat.js";

const MAX_WATCH_MINUTES = 30; // a master that restarts meanwhile never makes the record
const watchers = new Map(); // by subject, the AbortController of its last change

/** Loads and unloads do not wait, or a few slow ones would take every connection that the browser has. */
export function steerModel(verb, name, nodeId) {
  const isPlaced = verb === "load" || verb === "unload";
  const replicas = () =>
    cluster.model(name)?.replicas.filter((each) => !nodeId || each.node_id === nodeId) ?? [];
  const isDone = {
    load: () => replicas().some((replica) => replica.loaded),
    unload: () => replicas().every((replica) => replica.state === "stopped"),
    disable: () => replicas().some((replica) => replica.disabled),
    enable: () => !replicas().some((replica) => replica.disabled),
  }[verb];
  return steer({
    subject: JSON.stringify([name, nodeId]),
    what: `${verb} ${name}${nodeId ? ` on ${nodeId}` : ""}`,
    request: ["POST", verb, { model: name, ...(isPlaced && { node_id: nodeId, wait: false }) }],
    isDone: () => !replicas().length || isDone(),
    troubles: () => replicas().filter((replica) => replica.error || !replica.available).length,
  });
}

export function removeDeclaration(name) {
  return steer({
    subject: `model ${name}`,
    what: `remove ${name}`,
    request: ["DELETE", `declarations/${encodeURIComponent(name)}`],
    isDone: () => !cluster.models.some((model) => model.declaration?.name === name),
  });
}

export function steerNode(verb, nodeId) {
  return steer({
    subject: `node ${nodeId}`,
    what: `${verb} ${nodeId}`,
    request: ["POST", verb, { node_id: nodeId }],
    isDone: () => cluster.node(nodeId)?.drained !== (verb === "resume"),
  });
}

/** A failure's message goes once the change has happened anyway, or something that was wrong has fixed. */
async function steer({ subject, what, request: [method, route, body], isDone, troubles = () => 0 }) {
  dismiss(subject);
  watchers.get(subject)?.abort();
  const watcher = new AbortController();
  watchers.set(subject, watcher);
  const troublesNow = () => troubles() + Number(Boolean(cluster.storeError));
  let mostTroubles = 0;
  const isOver = () => {
    mostTroubles = Math.max(mostTroubles, troublesNow());
    return isDone() || troublesNow() < mostTroubles;
  };
  cluster.follow(watcher.signal, isOver);
  const end = (failure) => {
    watcher.abort();
    if (failure) notify(subject, `Could not ${what}. ${failure}`, isOver);
  };
  try {
    const options = { body: body && JSON.stringify(body), once: true };
    const response = await send(method, `router/v1/${route}`, options);
    if (response.status === 202) awaitRecord(response.headers.get("x-request-id"), watcher.signal, end);
    else end(null);
  } catch (error) {
    end(error.message);
  }
  cluster.refreshSoon();
}

/** Work that went on after its answer has its outcome in the master's recent requests. */
function awaitRecord(id, signal, onEnd) {
  const [cursors, deadline] = [new Cursors(), Date.now() + MAX_WATCH_MINUTES * 60_000];
  repeat(signal, 2, async () => {
    const reply = await get("requests", { id, after: cursors }).catch(() => null);
    if (reply) cursors.note(reply.cursor);
    if (!signal.aborted && (reply?.data.length || Date.now() > deadline)) onEnd(reply?.data[0]?.error);
  });
}
