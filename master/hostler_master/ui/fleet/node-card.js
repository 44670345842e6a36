// One node, with a bar of memory for each of its devices.

import { cluster, nameOf } from "../cluster.js";
import { action } from "../parts/controls.js";
import { element, elementWith, setBadge, setText } from "../parts/dom.js";
import { bytes, joined, plural, sum } from "../parts/format.js";
import { keyedList, textList } from "../parts/list.js";
import { steerNode } from "../steering.js";

const RESIDENT = ["ready", "loading", "unresponsive", "sleeping", "stopping"];
const COLOURS = 8;
const colourOfModel = new Map();

export const labelsOf = (node) => Object.entries(node.labels).map((label) => label.join("="));

export function nodeCard(id, rights) {
  let verb = "drain";
  const [badge, activity, facts] = [element("span"), element("p.quiet.grow"), element("p.quiet")];
  const [bars, faults] = [element("div.stack"), element("div.stack")];
  const toggle = action("", () => steerNode(verb, id));
  const showBars = keyedList(bars, (bar) => bar.label, deviceBar);
  const showFaults = textList(faults, "p.error");
  const head = element("div.row", element("h3.grow", id), badge, rights.steers && toggle);
  return {
    node: elementWith("article.card.node", { ariaLabel: id }, head, facts, bars, activity, faults),
    update(node) {
      const isDown = node.state === "down";
      verb = node.drained ? "resume" : "drain";
      setText(toggle, node.drained ? "Resume" : "Drain");
      toggle.ariaLabel = `${toggle.textContent} ${id}`;
      setBadge(badge, node.state);
      setText(facts, joined(node.address, node.version && `version ${node.version}`, labelsOf(node)));
      const load = joined(plural(node.models, "model"), `${node.leases} running`, `${node.queued} queued`);
      setText(
        activity,
        isDown ? "Start “hostler serve” on it. If that runs, its log says why it cannot join." : load,
      );
      showBars(isDown ? [] : barsOf(node));
      const declarations = Object.entries(node.declaration_errors).map((fault) => fault.join(": "));
      showFaults([node.error, node.ranking_error, ...declarations]);
    },
  };
}

function barsOf(node) {
  const replicas = cluster.replicasOn(node.node_id);
  const residents = replicas.filter((replica) => RESIDENT.includes(replica.state));
  const bars = node.devices.map((device) => {
    const label =
      device.index === null ? device.name || "Whole machine" : joined(`GPU ${device.index}`, device.name);
    const placed = residents.filter(
      (replica) => device.index === null || replica.gpus.includes(device.index),
    );
    const parts = device.models.length ? reservedParts(device, replicas) : placed.map(unsizedPart);
    return { ...device, label, parts };
  });
  const shown = new Set(bars.flatMap((bar) => bar.parts.map((part) => part.name)));
  const elsewhere = residents.map(unsizedPart).filter((part) => !shown.has(part.name));
  return elsewhere.length ? [...bars, { label: "On no device", parts: elsewhere, isAside: true }] : bars;
}

const unsizedPart = (replica) => ({ name: nameOf(replica), state: replica.state, size: 0 });

function reservedParts(device, replicas) {
  // A model that is being replaced has two runs for a moment.
  return [...Map.groupBy(device.models, (model) => model.local_id)].map(([localId, runs]) => {
    const replica = replicas.find((each) => each.local_id === localId);
    const [reserved, used] = [sum(runs, "reserved"), sum(runs, "used")];
    return {
      name: replica ? nameOf(replica) : localId,
      state: replica?.state,
      size: Math.max(reserved, used),
      used,
    };
  });
}

function deviceBar() {
  const [label, figures, busy, fault] = ["p", "span.quiet.grow", "span.quiet", "p.error"].map((each) =>
    element(each),
  );
  const [bar, legend] = [elementWith("div.bar", { role: "img" }), element("ul.legend")];
  const keyOf = (part) => `${part.kind}/${part.name}`;
  const showSegments = keyedList(bar, keyOf, segment);
  const showLegend = keyedList(legend, keyOf, legendEntry);
  return {
    node: element("div.device", label, element("div.row", figures, busy), bar, legend, fault),
    update(device) {
      const unnamed = (device.reserved ?? 0) - sum(device.models ?? [], "reserved");
      const rest = { "other models": unnamed, "other programs": device.used_by_others };
      const others = Object.entries(rest).map(([name, size]) => ({ name, size, kind: "other" }));
      const parts = [...device.parts, ...others.filter((part) => part.size > 0)];
      const memory = device.total
        ? `${bytes(sum(parts, "size"))} of ${bytes(device.total)}`
        : "memory unknown";
      setText(label, device.label);
      setText(figures, device.isAside ? "" : memory);
      setText(busy, typeof device.utilization === "number" ? `${device.utilization}% busy` : "");
      setText(fault, device.error);
      bar.hidden = !device.total;
      bar.ariaLabel = memory;
      showSegments(
        parts.filter((part) => part.size).map((part) => ({ ...part, share: part.size / device.total })),
      );
      showLegend(parts.length ? parts : [{ name: "free", kind: "free" }]);
    },
  };
}

/** In order of first sight, so that a model has one colour on every node, and neighbours seldom share one. */
function colourOf(part) {
  if (part.kind) return `var(--${part.kind})`;
  if (!colourOfModel.has(part.name)) colourOfModel.set(part.name, colourOfModel.size % COLOURS);
  return `var(--series-${colourOfModel.get(part.name)})`;
}

/** The part that is reserved, but measured as unused, is paler. */
function segment(first) {
  const node = element("span");
  node.style.setProperty("--colour", colourOf(first));
  return {
    node,
    update({ name, size, used, share }) {
      node.title = `${name}: ${bytes(size)}${used ? `, of which ${bytes(used)} is in use` : ""}`;
      node.style.width = `${share * 100}%`;
      node.style.setProperty("--used", `${used ? (used / size) * 100 : 100}%`);
    },
  };
}

function legendEntry(first) {
  const detail = element("span.quiet");
  const node = element("li", element("bdi", first.name), " ", detail);
  node.style.setProperty("--colour", colourOf(first));
  return {
    node,
    update({ size, used, state }) {
      const isMostlyUnused = used && used < size / 2; // as when a small model takes a whole device
      const use = isMostlyUnused && `uses ${bytes(used)}`;
      setText(detail, joined(size && bytes(size), use, state !== "ready" && state));
    },
  };
}
