// The live output of one replica's engine and tool servers.

import { get } from "../api.js";
import { button } from "../parts/controls.js";
import { element, elementWith, setText } from "../parts/dom.js";
import { repeat } from "../parts/repeat.js";

let closeOpenLog = () => {}; // only one is read at a time, as each read goes to a node

export function logPanel(model, rights) {
  let reading, opener;
  const [title, status] = [element("span.quiet.grow"), element("p.quiet")];
  const lines = elementWith("pre.log", { tabIndex: 0, role: "log" });
  const closeButton = button("Close the log", () => {
    close();
    opener.focus();
  });
  const node = element("div.stack", element("div.row", title, closeButton), lines, status);
  node.hidden = true;

  function close() {
    reading?.abort();
    node.hidden = true;
  }

  function open(nodeId, openedBy) {
    closeOpenLog();
    [closeOpenLog, opener, reading] = [close, openedBy, new AbortController()];
    lines.ariaLabel = `Output of ${model} on ${nodeId}`;
    setText(title, lines.ariaLabel);
    setText(lines, "");
    setText(status, rights.administers ? "" : "Logs may quote requests, so they need an admin key.");
    node.hidden = false;
    node.scrollIntoView({ block: "nearest" });
    const { signal } = reading;
    if (rights.administers) repeat(signal, 1, () => read(nodeId, signal));
  }

  async function read(nodeId, signal) {
    if (!node.checkVisibility()) return;
    try {
      const { data } = await get("dashboard/logs", { model, node_id: nodeId });
      if (!signal.aborted) show(data.flatMap((log) => log.lines));
    } catch (error) {
      if (!signal.aborted) setText(status, error.message);
    }
  }

  function show(latest) {
    setText(status, latest.length ? "" : "Nothing has been printed yet. Load the model, or use its tools.");
    const selection = getSelection();
    if (!selection.isCollapsed && lines.contains(selection.anchorNode)) return; // the user is copying some
    const wasAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8;
    setText(lines, latest.join("\n"));
    if (wasAtEnd) lines.scrollTop = lines.scrollHeight;
  }

  return { node, open, close };
}
