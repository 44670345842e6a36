// One model's row, which opens to show its replicas.

import { cluster } from "../cluster.js";
import { action, agrees, disclosure, setEnabled } from "../parts/controls.js";
import { cell, element, elementWith, setBadge, setText } from "../parts/dom.js";
import { bytes, count, joined, sum } from "../parts/format.js";
import { keyedList, pager, textList } from "../parts/list.js";
import { removeDeclaration, steerModel } from "../steering.js";
import { logPanel } from "./log.js";
import {
  canLoad,
  describeDownload,
  faultsOf,
  faultsOfModel,
  isResident,
  stateOfModel,
} from "./summary.js";

const REPLICAS_ON_A_PAGE = 20;

export function modelRow(name, rights) {
  let model, details;
  const wide = elementWith("td", { colSpan: rights.steers ? 7 : 6 });
  const detailsRow = element("tr.details", wide);
  const opener = disclosure("button.opener", detailsRow, (isOpen) => {
    details?.close();
    details = isOpen ? modelDetails(name, rights) : null;
    wide.replaceChildren(...(details ? [details.node] : []));
    details?.update(model);
  });
  setText(opener, name);
  const [badge, faults, progress] = [element("span"), element("div.stack.brief"), downloadBar()];
  const [loaded, running, queued, size] = ["Loaded", "Running", "Queued", "Size"].map((each) =>
    cell(each, "td.number"),
  );
  const showFaults = textList(faults, "p.error");
  const load = loadButton(name);
  const isDisabled = () => model.replicas.some((replica) => replica.disabled);
  const disable = action("", () => steerModel(isDisabled() ? "enable" : "disable", name));
  const cells = [
    element("td.name", opener, progress.node, faults),
    element("td.state", badge),
    loaded,
    running,
    queued,
    size,
  ];
  return {
    node: element(
      "tbody",
      element("tr", cells, rights.steers && element("td.actions", load.node, disable)),
      detailsRow,
    ),
    remove: () => details?.close(),
    update(latest) {
      model = latest;
      const { replicas } = model;
      const placed = replicas.filter((replica) => replica.node_id);
      const weights = replicas.find((replica) => replica.size)?.size;
      const state = stateOfModel(model);
      setBadge(badge, state);
      const ready = placed.filter((replica) => replica.loaded).length;
      setText(loaded, state === "tools only" ? "–" : `${count(ready)} of ${count(placed.length)}`);
      setText(running, count(sum(replicas, "leases")));
      setText(queued, count(sum(replicas, "queued")));
      setText(size, weights ? bytes(weights) : "–");
      progress.update(replicas.map((replica) => replica.download).filter(Boolean));
      showFaults(faultsOfModel(model, cluster.nodes));
      load.update(replicas);
      setText(disable, isDisabled() ? "Enable" : "Disable");
      disable.ariaLabel = `${disable.textContent} ${name}`;
      setEnabled(
        disable,
        replicas.some((replica) => replica.public_id),
      );
      details?.update(model);
    },
  };
}

/** For one replica with `nodeId`. Without it, the master chooses where to load, and unloads everywhere. */
function loadButton(name, nodeId) {
  let verb = "load";
  const node = action("", () => steerModel(verb, name, nodeId));
  return {
    node,
    update(replicas) {
      verb = replicas.some(isResident) ? "unload" : "load";
      setText(node, verb === "load" ? "Load" : "Unload");
      node.ariaLabel = `${node.textContent} ${name}${nodeId ? ` on ${nodeId}` : ""}`;
      setEnabled(node, verb === "unload" || replicas.some(canLoad));
    },
  };
}

function downloadBar() {
  const [bar, text] = [elementWith("progress", { max: 1, ariaLabel: "Downloaded" }), element("span.quiet")];
  const node = element("div.download", bar, text);
  return {
    node,
    update(downloads) {
      node.hidden = !downloads.length;
      if (node.hidden) return;
      const fields = ["bytes", "size", "bytes_per_second"];
      const total = Object.fromEntries(fields.map((field) => [field, sum(downloads, field)]));
      bar.value = total.size && total.bytes / total.size;
      setText(
        text,
        joined(describeDownload(total), downloads.length > 1 && `over ${downloads.length} nodes`),
      );
    },
  };
}

function modelDetails(name, rights) {
  let model;
  const [facts, list, log] = [element("p.quiet.grow"), element("div.replicas"), logPanel(name, rights)];
  const pages = pager(REPLICAS_ON_A_PAGE, () => showReplicas(pages.slice(model.replicas)));
  const keyOf = (replica) => `${replica.node_id}/${replica.local_id}`;
  const showReplicas = keyedList(list, keyOf, (replica) => replicaRow(name, replica.node_id, rights, log));
  const remove = action("Remove", async () => {
    const declared = model.declaration.name;
    const question = `Remove ${declared} from every node? Its files stay until their space is needed.`;
    if (await agrees(question, "Remove")) await removeDeclaration(declared);
  });
  remove.ariaLabel = `Remove ${name}`;
  return {
    node: element(
      "div.stack",
      element("div.row", facts, pages.node, rights.administers && remove),
      list,
      log.node,
    ),
    close: log.close,
    update(latest) {
      model = latest;
      setText(facts, describe(model));
      remove.hidden = !model.declaration;
      showReplicas(pages.slice(model.replicas));
    },
  };
}

function describe({ replicas, declaration }) {
  const first = replicas.find((replica) => replica.filename) ?? replicas[0];
  return joined(
    declaration ? `declared, with ${declaration.replicas ?? 0} to keep loaded` : first.filename,
    first?.model_hash && first.backend_mode,
    first?.capabilities ?? [],
    first?.aliases.map((alias) => `also ${alias}`) ?? [],
    Object.entries(first?.differs ?? {}).map(
      ([other, fields]) => `differs from ${other} in ${fields.join(", ")}`,
    ),
  );
}

function replicaRow(name, nodeId, rights, log) {
  const [badge, facts, faults, warnings] = ["span", "span.quiet.grow", "div.stack", "div.stack"].map((s) =>
    element(s),
  );
  const [load, progress] = [loadButton(name, nodeId), downloadBar()];
  const [showFaults, showWarnings] = [textList(faults, "p.error"), textList(warnings, "p.caution")];
  const openLog = action("Log", () => log.open(nodeId, openLog));
  openLog.ariaLabel = `Log of ${name} on ${nodeId}`;
  const place = nodeId ? element("strong", nodeId) : "“hostler forget” frees its name.";
  const head = element(
    "div.row",
    place,
    badge,
    facts,
    nodeId && rights.steers && load.node,
    nodeId && openLog,
  );
  return {
    node: element("div.stack", head, progress.node, faults, warnings),
    update(replica) {
      setBadge(badge, replica.status);
      setText(
        facts,
        joined(
          `${replica.leases ?? 0} running`,
          `${replica.queued ?? 0} queued`,
          replica.gpus.length && `GPU ${replica.gpus.join(", ")}`,
          replica.memory && `needs ${bytes(replica.memory)} (${replica.memory_source})`,
          replica.spills_to_ram ? "spills to RAM" : replica.too_large && "too large for this node",
          replica.kept && "kept loaded",
          replica.tool_home && "takes its tool calls",
        ),
      );
      load.update([replica]);
      setEnabled(openLog, replica.public_id && !["down", "downloading", "broken"].includes(replica.state));
      progress.update(replica.download ? [replica.download] : []);
      showFaults(faultsOf(replica));
      showWarnings(replica.warnings);
    },
  };
}
