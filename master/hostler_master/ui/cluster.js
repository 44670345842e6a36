// The page's copy of the cluster, kept current by asking the master for what has changed.

import { Cursors, get } from "./api.js";
import { byName } from "./parts/format.js";

// The master leaves out each field that has its default value.
const DEFAULTS = {
  replicas: {
    state: "down",
    aliases: [],
    differs: {},
    gpus: [],
    warnings: [],
    tool_errors: {},
    capabilities: [],
  },
};

class Cluster extends EventTarget {
  nodes = [];
  models = []; // each has its name, its replicas, and any declaration
  refused = [];
  time = 0; // by the master's clock, in seconds; 0 until it has answered
  storeError = "";
  refreshSoon = () => {};

  #cursors = new Cursors();
  #tablesByMaster = new Map();
  #tables = null; // those of the master that answered last
  #modelsByName = new Map();
  #replicasByNode = new Map();

  async refresh() {
    const reply = await get("dashboard/changes", { after: this.#cursors });
    const master = this.#cursors.note(reply.cursor);
    for (const other of this.#tablesByMaster.keys()) {
      if (!this.#cursors.has(other)) this.#tablesByMaster.delete(other);
    }
    if (reply.whole) this.#tablesByMaster.set(master, {});
    const tables = this.#tablesByMaster.get(master);
    for (const [name, rows] of Object.entries(reply.tables)) {
      const table = (tables[name] ??= new Map());
      for (const [key, row] of Object.entries(rows)) {
        if (row) table.set(key, { ...DEFAULTS[name], ...row });
        else table.delete(key);
      }
    }
    const hasChanged = (name) => tables !== this.#tables || Object.keys(reply.tables[name]).length > 0;
    if (hasChanged("nodes") || hasChanged("loads")) this.#listNodes(tables);
    if (hasChanged("replicas") || hasChanged("declarations")) this.#group(tables);
    this.refused = [...tables.refused.values()];
    [this.#tables, this.time, this.storeError] = [tables, reply.time, reply.store_error];
    this.dispatchEvent(new Event("change"));
  }

  /** Calls `draw` now if there is data, and after each answer until `signal` aborts. */
  follow(signal, draw) {
    this.addEventListener("change", draw, { signal });
    if (this.time) draw();
  }

  model(name) {
    return this.#modelsByName.get(name);
  }

  node(id) {
    return this.#tables?.nodes.get(id);
  }

  replicasOn(id) {
    return this.#replicasByNode.get(id) ?? [];
  }

  /** Each master counts its own requests, so this has the intervals of all that have answered. */
  get traffic() {
    return [...this.#tablesByMaster.values()].flatMap((tables) => [...tables.traffic.values()]);
  }

  #listNodes({ nodes, loads }) {
    const loaded = [...nodes.values()].map((node) => {
      const { leases = 0, queued = 0, utilization = [] } = loads.get(node.node_id);
      const devices = node.devices.map((device, index) => ({ ...device, utilization: utilization[index] }));
      return { ...node, leases, queued, devices };
    });
    this.nodes = loaded.sort((a, b) => byName(a.node_id, b.node_id));
  }

  #group({ replicas, declarations }) {
    const models = new Map();
    for (const [name, group] of Map.groupBy(replicas.values(), nameOf)) {
      models.set(name, { name, replicas: group.sort((a, b) => byName(a.node_id ?? "", b.node_id ?? "")) });
    }
    const declared = [...replicas.values()].filter((replica) => replica.declared);
    const publicNames = new Map(declared.map((replica) => [replica.local_id, nameOf(replica)]));
    for (const declaration of declarations.values()) {
      const name = publicNames.get(declaration.name) ?? declaration.name;
      models.set(name, { name, replicas: [], ...models.get(name), declaration });
    }
    this.#modelsByName = models;
    this.#replicasByNode = Map.groupBy(replicas.values(), (replica) => replica.node_id);
    this.models = [...models.values()].sort((a, b) => byName(a.name, b.name));
  }
}

export const nameOf = (replica) => replica.public_id ?? replica.local_id;
export const cluster = new Cluster();
