// The table of models.

import { cluster } from "../cluster.js";
import { formOpener } from "../parts/controls.js";
import { element, setText, table } from "../parts/dom.js";
import { count, plural } from "../parts/format.js";
import { finder, keyedList } from "../parts/list.js";
import { addForm } from "./add-form.js";
import { modelRow } from "./row.js";
import { faultsOf, isResident } from "./summary.js";

const COLUMNS = {
  Model: "",
  State: "state",
  Loaded: "number",
  Running: "number",
  Queued: "number",
  Size: "number",
};

const hasReplica = (test) => (model) => model.replicas.some(test);
const isFaulty = (replica) => faultsOf(replica).length > 0;
const KINDS = {
  "All models": () => true,
  Loaded: hasReplica(isResident),
  Busy: hasReplica((replica) => replica.leases || replica.queued),
  Downloading: hasReplica((replica) => replica.download),
  "With errors": (model) =>
    !model.replicas.length || model.declaration?.failure || model.replicas.some(isFaulty),
  Disabled: hasReplica((replica) => replica.disabled),
};

const SEARCH = {
  label: "Filter models",
  placeholder: "Model or node",
  kinds: KINDS,
  textOf: ({ name, replicas }) =>
    [name, ...replicas.flatMap((replica) => [replica.node_id, ...replica.aliases])].join(" "),
  pageSize: 100,
};

export function modelsView(rights) {
  const [heading, empty] = [element("h2.grow"), element("p.empty")];
  const rows = table("Models", rights.steers ? { ...COLUMNS, Actions: "actions" } : COLUMNS);
  const search = finder(SEARCH, draw);
  const showRows = keyedList(
    rows,
    (model) => model.name,
    (model) => modelRow(model.name, rights),
  );

  const adding = addForm(rights, (name) => {
    addButton.toggle(false);
    addButton.focus();
    // Among many, the new model could be on any page.
    search.searchAllFor(cluster.models.length < SEARCH.pageSize ? "" : name);
  });
  const addButton = formOpener("Add a model", adding);

  function draw() {
    const { models } = cluster;
    const found = search.find(models);
    setText(
      heading,
      (found.length < models.length ? `${count(found.length)} of ` : "") + plural(models.length, "model"),
    );
    const hint = models.length
      ? "No model matches. Clear the filter to see them all."
      : `There are no models yet. ${rights.steers ? "Press “Add a model” to fetch" : "An admin can add"} one from ` +
        "the hub, or put a .model.yaml or .kcpps file in a node's folder of models.";
    setText(empty, found.length ? "" : hint);
    rows.hidden = !found.length;
    showRows(search.slice(found));
  }

  const toolbar = element("div.row.toolbar", heading, search.nodes, rights.steers && addButton);
  return {
    node: element("section.live", toolbar, adding, rows, empty),
    show: (signal) => cluster.follow(signal, draw),
  };
}
