// Keys, and what they have used. A key that cannot monitor sees only its own usage.

import { change, get } from "../api.js";
import { action, agrees, formOpener, setEnabled } from "../parts/controls.js";
import { cell, element, setBadge, setText, table } from "../parts/dom.js";
import { count, dateAndTime, joined, plural } from "../parts/format.js";
import { finder, keyedList } from "../parts/list.js";
import { dismiss, notify } from "../parts/notices.js";
import { repeat } from "../parts/repeat.js";
import { newKeyForm, issuedKey } from "./new-key.js";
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
  const hint = "The list of keys needs an admin key, or a monitor key without patterns.";
  return {
    node: element("section.live", list?.node ?? (rights.watches && element("p.empty", hint)), usage.node),
    show(signal) {
      list?.show(signal);
      usage.show(signal);
    },
  };
}

function keyList(rights) {
  let keys = [];
  let readSoon = () => {};
  const [heading, empty, fault] = [element("h2.grow", "Keys"), element("p.empty"), element("p.error")];
  const issued = element("div.stack");
  const rows = table("Keys", rights.administers ? { ...COLUMNS, Actions: "actions single" } : COLUMNS);
  const showRows = keyedList(
    rows,
    (key) => `${key.built_in}/${key.name}`,
    (key) => keyRow(key, rights, () => readSoon()),
  );
  const search = finder(SEARCH, draw);

  const adding = newKeyForm((key) => {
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
    if (!found.length) setText(empty, "No key matches. Clear the filter to see them all.");
    else setText(empty, keys.every((key) => key.built_in) ? first : "");
    rows.hidden = !found.length;
    showRows(search.slice(found));
  }

  async function read() {
    const reply = await get("dashboard/keys").catch((error) => error);
    setText(fault, reply.status ? reply.message : "");
    keys = reply.data ?? keys;
    if (reply.data) draw();
  }

  rows.hidden = true;
  const toolbar = element("div.row.toolbar", heading, search.nodes, rights.administers && addButton);
  return {
    node: element("div.part", toolbar, rights.administers && adding, issued, fault, rows, empty),
    show: (signal) => (readSoon = repeat(signal, POLL_SECONDS, read)),
  };
}

function keyRow({ name, built_in: isBuiltIn }, rights, onChange) {
  const [grant, badge] = [element("p.quiet"), element("span")];
  const [tokens, used, expires] = [
    cell("Tokens today", "td.number"),
    cell("Last used", "td.date"),
    cell("Expires", "td.date"),
  ];
  const revoke = action("Revoke", async () => {
    const own = name === rights.name ? " This page is using it." : "";
    if (!(await agrees(`Revoke the key of ${name}? It stops working at once, for good.${own}`, "Revoke")))
      return;
    dismiss(`key ${name}`);
    await change("DELETE", `keys/${encodeURIComponent(name)}`).catch((error) =>
      notify(`key ${name}`, `Could not revoke ${name}. ${error.message}`),
    );
    onChange();
  });
  revoke.ariaLabel = `Revoke ${name}`;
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
      element("tr", cells, rights.administers && element("td.actions.single", !isBuiltIn && revoke)),
    ),
    update(key) {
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
      setEnabled(revoke, key.state !== "revoked");
    },
  };
}
