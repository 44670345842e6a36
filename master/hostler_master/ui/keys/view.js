// Keys, and what they have used. A key that cannot monitor sees only its own usage.

import { change, get } from "../api.js";
import { changing } from "../parts/changing.js";
import { button, formOpener, setEnabled } from "../parts/controls.js";
import { cell, element, setBadge, setText, table } from "../parts/dom.js";
import { count, dateAndTime, joined, plural } from "../parts/format.js";
import { finder, keyedList } from "../parts/list.js";
import { repeat } from "../parts/repeat.js";
import { editKeyDialog, issuedKey, newKeyForm } from "./new-key.js";
import { peopleList } from "./people.js";
import { usagePanel } from "./usage.js";

const POLL_SECONDS = 10;
const COLUMNS = {
  Key: "",
  State: "state",
  "Tokens today": "number wide",
  "Last used": "date",
  Expires: "date",
};
const LIMITS = {
  requests_per_minute: "requests a minute",
  tokens_per_day: "tokens a day",
  concurrency: "at once",
};
const SEARCH = {
  label: "Filter keys",
  placeholder: "Name, right or state",
  textOf: (key) => [key.name, key.state, ...key.allow].join(" "),
  pageSize: 10,
};

export function keysView(rights) {
  const usage = usagePanel(rights);
  const list = rights.inspects ? keyList(rights) : null;
  const people = rights.administers && rights.signInUrl ? peopleList() : null;
  const hint = "The list of keys needs an admin key, or a monitor key without patterns.";
  return {
    node: element(
      "section.live",
      people?.node,
      list?.node ?? (rights.watches && element("p.empty", hint)),
      usage.node,
    ),
    show(signal) {
      people?.show(signal);
      list?.show(signal);
      usage.show(signal);
    },
  };
}

/** With `isOwn`, these are the keys of the person who is signed in, who may make and revoke them. */
export function keyList(rights, isOwn = false) {
  const [route, mayChange] = isOwn ? ["me/keys", true] : ["keys", rights.administers];
  let keys = [];
  let readSoon = () => {};
  const [heading, empty, fault] = [element("h2.grow", "Keys"), element("p.empty"), element("p.error")];
  const issued = element("div.stack");
  const rows = table("Keys", mayChange ? { ...COLUMNS, Actions: isOwn ? "actions single" : "actions" } : COLUMNS);
  const showRows = keyedList(
    rows,
    (key) => `${key.built_in}/${key.name}`,
    (key) => keyRow(key, rights, mayChange && route, () => readSoon()),
  );
  const search = finder(SEARCH, draw);

  const adding = newKeyForm(isOwn && rights.granted, (key) => {
    addButton.toggle(false);
    const panel = issuedKey(key, () => addButton.focus());
    issued.prepend(panel);
    panel.focus();
    readSoon();
  });
  const addButton = formOpener("New key", adding);

  function draw() {
    const found = search.find(keys);
    setText(heading, plural(keys.length, "key"));
    const first = `Nobody has a key of their own yet. ${rights.administers ? "Press “New key”" : "Ask an admin"} to make one.`;
    if (isOwn && !keys.length) setText(empty, "You have no key yet. Press “New key” to make one.");
    else if (!found.length) setText(empty, "No key matches. Clear the filter to see them all.");
    else setText(empty, keys.every((key) => key.built_in) ? first : "");
    rows.hidden = !found.length;
    showRows(search.slice(found));
  }

  async function read() {
    const reply = await get(isOwn ? route : "dashboard/keys").catch((error) => error);
    setText(fault, reply.status ? reply.message : "");
    keys = reply.data ?? keys;
    if (reply.data) draw();
  }

  rows.hidden = true;
  const toolbar = element("div.row.toolbar", heading, search.nodes, mayChange && addButton);
  return {
    node: element("div.part", toolbar, mayChange && adding, issued, fault, rows, empty),
    show: (signal) => (readSoon = repeat(signal, POLL_SECONDS, read)),
  };
}

/** `route` is where it can be changed, if it can. */
function keyRow({ name, built_in: isBuiltIn }, rights, route, onChange) {
  let current;
  const edit = route === "keys" && button("Edit", () => editKeyDialog(current, onChange));
  if (edit) edit.ariaLabel = `Edit ${name}`;
  const [grant, badge] = [element("p.quiet"), element("span")];
  const [tokens, used, expires] = [
    cell("Tokens today", "td.number"),
    cell("Last used", "td.date"),
    cell("Expires", "td.date"),
  ];
  const own = name === rights.name ? " This page is using it." : "";
  const question = `Revoke the key of ${name}? It stops working at once, for good.${own}`;
  const end = () => change("DELETE", `${route}/${encodeURIComponent(name)}`);
  const revoke = changing("Revoke", name, end, onChange, question);
  const cells = [
    element("td.name", element("strong", name), grant),
    element("td.state", badge),
    tokens,
    used,
    expires,
  ];
  return {
    node: element(
      "tbody",
      element("tr", cells, route && element(edit ? "td.actions" : "td.actions.single", !isBuiltIn && [edit, revoke])),
    ),
    update(key) {
      current = key;
      setText(
        grant,
        joined(
          key.allow.join(", "),
          key.models && `models ${key.models.join(", ")}`,
          key.tools && `tools ${key.tools.join(", ")}`,
          Object.entries(LIMITS).map(([field, unit]) => key[field] && `${count(key[field])} ${unit}`),
          key.priority !== "normal" && `${key.priority} priority`,
        ),
      );
      setBadge(badge, isBuiltIn ? "in YAML" : key.state);
      setText(tokens, count(key.tokens_today));
      setText(used, key.last_used_at ? dateAndTime(key.last_used_at) : "never");
      setText(expires, key.expires_at ? dateAndTime(key.expires_at) : "never");
      for (const each of [edit, revoke]) if (each) setEnabled(each, key.state !== "revoked");
    },
  };
}
