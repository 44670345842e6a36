// The latest requests, the newest first.

import { Cursors, get } from "../api.js";
import { cluster } from "../cluster.js";
import { button, checkbox, input } from "../parts/controls.js";
import { element, elementWith, setText, table } from "../parts/dom.js";
import { keyedList } from "../parts/list.js";
import { repeat } from "../parts/repeat.js";
import { COLUMNS, requestRow } from "./row.js";

const SHOWN = 100;
const POLL_SECONDS = 2;
const MAX_SUGGESTIONS = 50;

export function requestsView() {
  let found, shown, cursors;
  let readSoon = () => {};
  let isPointedAt = false;
  const opened = new Set();
  const keysSeen = new Set();
  const rows = table("Requests", COLUMNS);
  const showRows = keyedList(
    rows,
    (request) => request,
    (request) => requestRow(request, opened),
  );
  const [empty, fault] = [element("p.empty"), element("p.error")];
  const key = suggesting("Key", () => [...keysSeen]);
  const model = suggesting("Model", () => cluster.models.map(({ name }) => name));
  const failed = checkbox("Only failures");
  const showNewer = button("Show newer", catchUp, "button.newer");

  function restart() {
    [found, cursors] = [[], new Cursors()];
    opened.clear();
    catchUp(); // A row of the last filter could be pressed just as the answer replaces it.
    readSoon();
  }

  async function read() {
    const askedWith = cursors;
    const filter = {
      key: key.box.value.trim(),
      model: model.box.value.trim(),
      failed: failed.box.checked || "",
    };
    const reply = await get("requests", { ...filter, limit: SHOWN, after: cursors }).catch((error) => error);
    if (askedWith !== cursors) return; // the filter has changed meanwhile
    setText(fault, reply.status ? reply.message : ""); // the bar at the top tells of silence
    if (!reply.data) return;
    cursors.note(reply.cursor);
    for (const request of reply.data) {
      request.endedAt = Date.parse(request.time) + request.ms;
      if (request.key) keysSeen.add(request.key);
    }
    found = newestFirst([...reply.data, ...found]).slice(0, SHOWN);
    const hint = Object.values(filter).some(Boolean)
      ? "No recent request matches. Names must be whole, and in their own letter case."
      : "No request has ended since the master started. Send one from the playground.";
    setText(empty, found.length ? "" : hint);
    // New rows would move the one that the user is about to press, or is reading.
    const isInUse = isPointedAt || rows.querySelector(":focus-visible") || opened.size;
    if (!shown.length || !isInUse) catchUp();
    else showNewer.classList.toggle("due", found[0] !== shown[0]);
  }

  function catchUp() {
    shown = newestFirst([...new Set([...found, ...opened])]);
    rows.hidden = !shown.length;
    showNewer.classList.remove("due");
    showRows(shown);
  }

  rows.onpointerenter = () => (isPointedAt = true);
  rows.onpointerleave = () => (isPointedAt = false);
  key.box.oninput = model.box.oninput = failed.box.onchange = restart;
  restart();
  const heading = element("div.row.grow", element("h2", "Recent requests"), showNewer);
  return {
    node: element(
      "section.live",
      element("div.row.toolbar", heading, key.nodes, model.nodes, failed.node),
      fault,
      rows,
      empty,
    ),
    show(signal) {
      isPointedAt = false;
      readSoon = repeat(signal, POLL_SECONDS, read);
    },
  };
}

const newestFirst = (requests) => requests.sort((a, b) => b.endedAt - a.endedAt);

/** A filter box that offers the names which have what was typed. */
function suggesting(label, names) {
  const box = input({
    type: "search",
    ariaLabel: `Filter by ${label.toLowerCase()}`,
    placeholder: label,
    maxLength: 300,
  });
  const list = elementWith("datalist", { id: `suggested-${label}` });
  const suggest = () => {
    const fitting = names().filter((name) => name.toLowerCase().includes(box.value.trim().toLowerCase()));
    list.replaceChildren(...fitting.slice(0, MAX_SUGGESTIONS).map((name) => new Option("", name)));
  };
  box.setAttribute("list", list.id);
  for (const event of ["focus", "input"]) box.addEventListener(event, suggest);
  return { box, nodes: [box, list] };
}
