// Changes to the cluster, and what the page says when one is refused.

import { change } from "./api.js";
import { cluster } from "./cluster.js";
import { dismiss, notify } from "./parts/notices.js";

const isTroubled = (replica) => Boolean(replica.error) || ["down", "broken"].includes(replica.state);

/** Loads and unloads do not wait, or a few slow ones would take every connection that the browser has. */
export function steerModel(verb, name, nodeId) {
  const isPlaced = verb === "load" || verb === "unload";
  const replicas = () => cluster.model(name)?.replicas.filter((each) => !nodeId || each.node_id === nodeId) ?? [];
  const isDone = {
    load: () => replicas().some((replica) => replica.loaded),
    unload: () => replicas().every((replica) => replica.state === "stopped"),
    disable: () => replicas().some((replica) => replica.disabled),
    enable: () => !replicas().some((replica) => replica.disabled),
  }[verb];
  return steer({
    subject: `model ${name}`,
    what: `${verb} ${name}${nodeId ? ` on ${nodeId}` : ""}`,
    request: ["POST", verb, { model: name, ...(isPlaced && { node_id: nodeId, wait: false }) }],
    isDone: () => !replicas().length || isDone(),
    troubles: () => replicas().filter((replica) => isTroubled(replica) || !replica.available).length,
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

/** A refusal's message goes once the change has happened anyway, or something that was wrong has mended. */
async function steer({ subject, what, request, isDone, troubles = () => 0 }) {
  dismiss(subject);
  try {
    await change(...request);
  } catch (error) {
    const troublesNow = () => troubles() + Number(Boolean(cluster.storeError));
    let mostTroubles = troublesNow();
    notify(subject, `Could not ${what}. ${error.message}`, () => {
      mostTroubles = Math.max(mostTroubles, troublesNow());
      return isDone() || troublesNow() < mostTroubles;
    });
  }
  cluster.refreshSoon();
}
