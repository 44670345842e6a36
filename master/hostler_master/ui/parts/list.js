// Lists that are updated in place, so that focus, a selection and a half-made click survive new data.

import { button, input, selectAmong, setEnabled } from "./controls.js";
import { element, setText } from "./dom.js";
import { count } from "./format.js";

/**
 * Returns a function that shows items as the last children of `container`.
 * `makeRow(item)` gives `{node, update(item), remove()}`, once for each key. Its methods are optional.
 */
export function keyedList(container, keyOf, makeRow) {
  const heading = container.lastElementChild;
  let rows = new Map();
  return (items) => {
    const earlier = rows;
    rows = new Map(items.map((item) => [keyOf(item), earlier.get(keyOf(item)) ?? makeRow(item)]));
    for (const [key, row] of earlier) if (!rows.has(key)) removeRow(row);
    let place = heading ? heading.nextElementSibling : container.firstElementChild;
    for (const item of items) rows.get(keyOf(item)).update?.(item);
    for (const { node } of rows.values()) {
      if (node === place) place = place.nextElementSibling;
      else container.insertBefore(node, place); // only if it must, as a node that moves loses its focus
    }
  };
}

function removeRow({ node, remove }) {
  if (node.contains(document.activeElement)) {
    // The row itself and not its button, or a second Enter would act on something else.
    const neighbour = node.nextElementSibling ?? node.previousElementSibling ?? node.parentElement;
    neighbour.tabIndex = -1;
    neighbour.focus({ preventScroll: true });
  }
  remove?.();
  node.remove();
}

/** Returns a function that shows each different text as one `selector` in `container`. */
export function textList(container, selector) {
  const show = keyedList(container, String, (text) => ({ node: element(selector, text) }));
  return (texts) => show(texts.filter(Boolean));
}

/** Cuts a long list into pages. `onTurn` should call `slice` again. */
export function pager(size, onTurn) {
  let page = 0;
  const turn = (step) => () => {
    page += step;
    onTurn();
  };
  const [previous, next] = [button("Previous", turn(-1)), button("Next", turn(1))];
  const range = element("span.quiet");
  const node = element("div.row.pager", range, previous, next);
  node.hidden = true;
  return {
    node,
    rewind: turn(-Infinity),
    slice(items) {
      const lastPage = Math.max(Math.ceil(items.length / size) - 1, 0);
      page = Math.max(Math.min(page, lastPage), 0);
      const shown = items.slice(page * size, (page + 1) * size);
      setText(
        range,
        `${count(page * size + 1)}–${count(page * size + shown.length)} of ${count(items.length)}`,
      );
      setEnabled(previous, page > 0);
      setEnabled(next, page < lastPage);
      node.hidden = lastPage === 0;
      return shown;
    },
  };
}

/**
 * A search box, a choice among any `kinds`, and a pager. `onChange` should call `find` and `slice` again.
 * `kinds` maps each name to a test, and its first admits everything. `textOf(item)` is what is searched.
 */
export function finder({ label, placeholder, kinds, textOf, pageSize }, onChange) {
  const pages = pager(pageSize, onChange);
  const box = input({ type: "search", ariaLabel: label, placeholder, oninput: pages.rewind });
  const kind = kinds && selectAmong(kinds, "Show");
  if (kind) kind.onchange = pages.rewind;
  return {
    nodes: [box, kind, pages.node],
    slice: pages.slice,
    /** Those of the chosen kind that have every word that was typed, in any letter case. */
    find(items) {
      const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
      const hasWords = (text) => words.every((word) => text.includes(word));
      const ofKind = kind ? items.filter(kinds[kind.value]) : items;
      return words.length ? ofKind.filter((item) => hasWords(textOf(item).toLowerCase())) : ofKind;
    },
    searchAllFor(text) {
      box.value = text;
      if (kind) kind.selectedIndex = 0;
      pages.rewind();
    },
  };
}
