// What is said of a replica, and of a model over all its replicas.

import { bytes, joined, plural } from "../parts/format.js";

// A model is in the first of these states that any of its replicas has.
const BEST_FIRST = [
  ...["disabled", "ready", "loading", "downloading", "stopping", "resting", "unresponsive"],
  ...["sleeping", "stopped", "tools only", "failed", "broken", "down"],
];
const MAX_FAULTS = 3;
const MAX_NAMES = 3;

export const isResident = (replica) =>
  ["ready", "loading", "unresponsive", "sleeping"].includes(replica.state);
export const canLoad = (replica) => Boolean(replica.model_hash && replica.available);

export function stateOfModel({ replicas }) {
  const states = new Set(replicas.map((replica) => replica.status));
  return BEST_FIRST.find((state) => states.has(state)) ?? replicas[0]?.state ?? "not placed";
}

/** What a node last reported is left out while it is down. */
export function faultsOf(replica) {
  if (replica.state === "down") return [replica.node_id ? "The node is down." : "No node has it now."];
  const ofTools = Object.entries(replica.tool_errors).map((fault) => fault.join(": "));
  return [...new Set([replica.error, replica.download?.error, ...ofTools])].filter(Boolean);
}

/** Each cause once, with the nodes that have it. `nodes` are all the cluster's. */
export function faultsOfModel({ replicas, declaration }, nodes) {
  const faults = replicas.flatMap((replica) =>
    faultsOf(replica).map((text) => ({ text, place: replica.node_id })),
  );
  if (declaration && !replicas.some((replica) => replica.declared)) {
    for (const { node_id: place, declaration_errors: errors } of nodes) {
      if (Object.hasOwn(errors, declaration.name)) faults.push({ text: errors[declaration.name], place });
    }
  }
  const causes = [...Map.groupBy(faults, (fault) => fault.text)];
  const lines = causes.slice(0, MAX_FAULTS).map(([text, group]) => {
    const places = group.map((fault) => fault.place).filter(Boolean);
    return places.length ? `${someOf(places)}: ${text}` : text;
  });
  if (causes.length > MAX_FAULTS) lines.push(`and ${plural(causes.length - MAX_FAULTS, "other error")}`);
  if (declaration?.failure) lines.push(`The rollout has stopped: ${declaration.failure}`);
  if (!replicas.length && !lines.length)
    lines.push("No node has taken it yet. “hostler model list” says why.");
  return lines;
}

function someOf(names) {
  const more = names.length - MAX_NAMES;
  return names.slice(0, MAX_NAMES).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

export function describeDownload({ bytes: done, size, bytes_per_second: speed }) {
  return size
    ? joined(`${bytes(done)} of ${bytes(size)}`, speed && `${bytes(speed)}/s`)
    : "asking the hub for its files";
}
