// The fleet: totals, charts of the traffic, and a card for each node.

import { cluster } from "../cluster.js";
import { element, setText } from "../parts/dom.js";
import { count, joined, plural, sum } from "../parts/format.js";
import { finder, keyedList, textList } from "../parts/list.js";
import { labelsOf, nodeCard } from "./node-card.js";
import { trafficCharts } from "./traffic.js";

const hasError = (node) => node.error || node.ranking_error || node.devices.some((device) => device.error);
const KINDS = {
  "All nodes": () => true,
  Down: (node) => node.state === "down",
  Drained: (node) => node.drained,
  Busy: (node) => node.leases || node.queued,
  "With errors": (node) => hasError(node) || Object.keys(node.declaration_errors).length,
};

const SEARCH = {
  label: "Filter nodes",
  placeholder: "Node, label or model",
  kinds: KINDS,
  textOf: (node) =>
    [node.node_id, ...labelsOf(node), ...node.loaded, ...node.devices.map(({ name }) => name)].join(" "),
  pageSize: 48,
};

export function fleetView(rights) {
  const charts = trafficCharts();
  const [heading, totals] = [element("h2"), element("span.quiet")];
  const [cards, empty, faults] = [element("div.nodes"), element("p.empty"), element("div.stack")];
  const search = finder(SEARCH, draw);
  const showCards = keyedList(
    cards,
    (node) => node.node_id,
    (node) => nodeCard(node.node_id, rights),
  );
  const showFaults = textList(faults, "p.error");

  function draw() {
    const { nodes } = cluster;
    const found = search.find(nodes);
    const states = Map.groupBy(nodes, (node) => node.state);
    const others = [...states].filter(([state]) => state !== "up");
    setText(heading, `${count(states.get("up")?.length ?? 0)} of ${plural(nodes.length, "node")} up`);
    setText(
      totals,
      joined(
        others.map(([state, group]) => `${count(group.length)} ${state}`),
        plural(cluster.models.length, "model"),
        `${count(sum(nodes, "leases"))} running`,
        `${count(sum(nodes, "queued"))} queued`,
      ),
    );
    const hint = nodes.length
      ? "No node matches. Clear the filter to see them all."
      : "No node has joined yet. On each GPU host, run “hostler join ADDRESS --token TOKEN” with the master's " +
        "cluster.bind and cluster.token, and then “hostler serve”.";
    setText(empty, found.length ? "" : hint);
    showCards(search.slice(found));
    showFaults(
      cluster.refused.map((one) => `${one.node_id ?? "A node"} at ${one.address} is refused: ${one.reason}`),
    );
    charts.update(cluster.traffic, cluster.time);
  }

  const toolbar = element("div.row.toolbar", element("div.totals", heading, totals), search.nodes);
  return {
    node: element("section.live", charts.node, toolbar, cards, empty, faults),
    show: (signal) => cluster.follow(signal, draw),
  };
}
