// Makes and updates elements. Whatever is not a node becomes text, so nothing from the cluster is markup.

/** `element("p.quiet", "text", child)`. Children that are null, false or "" are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  for (const child of children.flat()) if (child || child === 0) made.append(child);
  return made;
}

/** An element with properties, which are always the page's own. */
export function elementWith(selector, properties, ...children) {
  return Object.assign(element(selector, ...children), properties);
}

/** Writing the same text again would clear the user's selection in it. */
export function setText(node, text) {
  const wanted = String(text ?? "");
  if (node.textContent !== wanted) node.textContent = wanted;
}

const WELL = ["up", "ready", "active", "answered", "set", "connected"];
const ILL = ["down", "broken", "unresponsive", "failed", "not placed", "removed"];
const PASSING = ["downloading", "loading", "stopping", "drained", "resting", "waiting", "running"];

export function setBadge(node, text, tone = toneOf(text)) {
  setText(node, text);
  node.className = `badge ${tone}`;
}

function toneOf(state) {
  if (WELL.includes(state)) return "good";
  if (ILL.includes(state)) return "bad";
  return PASSING.includes(state) ? "warn" : "";
}

/** A cell that keeps its column's name, for phones, which have no room for the table's head. */
export function cell(label, selector = "td") {
  const made = element(selector);
  made.dataset.label = label;
  return made;
}

/** `columns` maps each heading to its class. */
export function table(label, columns) {
  const headings = Object.entries(columns).map(([text, className]) =>
    elementWith("th", { scope: "col", className }, text),
  );
  return elementWith("table", { ariaLabel: label }, element("thead", element("tr", headings)));
}
