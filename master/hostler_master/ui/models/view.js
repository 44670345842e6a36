// The table of models.

import { cluster } from "../cluster.js";
import { disclosure, input, selectAmong } from "../parts/controls.js";
import { element, setText, table } from "../parts/dom.js";
import { count, plural } from "../parts/format.js";
import { keyedList, matcher, pager } from "../parts/list.js";
import { addForm } from "./add-form.js";
import { modelRow } from "./row.js";
import { faultsOf, isResident } from "./summary.js";

const MODELS_ON_A_PAGE = 100;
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

const searchText = ({ name, replicas }) =>
  [name, ...replicas.flatMap((replica) => [replica.node_id, ...replica.aliases])].join(" ");

export function modelsView(rights) {
  const [heading, empty] = [element("h2.grow"), element("p.empty")];
  const rows = table("Models", rights.steers ? { ...COLUMNS, Actions: "actions" } : COLUMNS);
  const pages = pager(MODELS_ON_A_PAGE, draw);
  const filter = input({ type: "search", ariaLabel: "Filter models", placeholder: "Model or node" });
  const kind = selectAmong(KINDS, "Show");
  filter.oninput = kind.onchange = pages.rewind;
  const showRows = keyedList(
    rows,
    (model) => model.name,
    (model) => modelRow(model.name, rights),
  );

  const adding = addForm(rights, (name) => {
    addButton.toggle(false);
    kind.value = "All models";
    // Among many, the new model could be on any page.
    filter.value = cluster.models.length < MODELS_ON_A_PAGE ? "" : name;
    addButton.focus();
    pages.rewind();
  });
  const addButton = disclosure(
    "button.primary",
    adding,
    (isOpen) => isOpen && adding.querySelector("input")?.focus(),
  );
  setText(addButton, "Add a model");

  function draw() {
    const { models } = cluster;
    const isWanted = matcher(filter.value);
    const found = models.filter((model) => KINDS[kind.value](model) && isWanted(() => searchText(model)));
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
    showRows(pages.slice(found));
  }

  const toolbar = element("div.row.toolbar", heading, filter, kind, pages.node, rights.steers && addButton);
  return {
    node: element("section.live", toolbar, adding, rows, empty),
    show: (signal) => cluster.follow(signal, draw),
  };
}
