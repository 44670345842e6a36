// A titled table that shows one route's rows, and reads them again every few seconds.

import { get } from "../api.js";
import { element, setText, table } from "./dom.js";
import { finder, keyedList } from "./list.js";
import { repeat } from "./repeat.js";

const POLL_SECONDS = 5;
const ROWS_ON_A_PAGE = 10;

/** `makeRow(item, readSoon)` gives `{cells, update(item)}`. With `textOf(item)`, the rows can be filtered. */
export function listing({ title, route, columns, keyOf, makeRow, whenEmpty, textOf }) {
  let items = [];
  let readSoon = () => {};
  const [rows, empty, fault] = [table(title, columns), element("p.empty"), element("p.error")];
  const showRows = keyedList(rows, keyOf, (item) => {
    const { cells, update } = makeRow(item, () => readSoon());
    return { node: element("tbody", element("tr", cells)), update };
  });
  const label = `Filter ${title.toLowerCase()}`;
  const search = textOf && finder({ label, placeholder: "Filter", textOf, pageSize: ROWS_ON_A_PAGE }, draw);

  function draw() {
    const shown = search ? search.slice(search.find(items)) : items;
    setText(empty, shown.length ? "" : items.length ? "Nothing matches the filter." : whenEmpty);
    rows.hidden = !shown.length;
    showRows(shown);
  }

  async function read() {
    const reply = await get(route).catch((error) => error);
    setText(fault, reply.status ? reply.message : "");
    items = reply.data ?? items;
    if (reply.data) draw();
  }

  rows.hidden = true;
  const toolbar = element("div.row.toolbar", element("h2.grow", title), search?.nodes);
  return {
    node: element("div.part", toolbar, fault, rows, empty),
    show: (signal) => (readSoon = repeat(signal, POLL_SECONDS, read)),
  };
}
