// Makes or edits a key, and shows a new one's secret this once.

import { BASE, change } from "../api.js";
import { button, checkbox, copyable, field, form, input, select } from "../parts/controls.js";
import { element, elementWith } from "../parts/dom.js";
import { notify } from "../parts/notices.js";

const RIGHTS = { inference: true, tools: true, monitor: false, admin: false };
const TEXTS = {
  models: ["Only these models", "all; or *, !billing"],
  tools: ["Only these tools", "all; or get_*"],
  expires: ["Expires after", "never; or 90d"],
};
const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_day: "Tokens a day",
  concurrency: "Requests at once",
};

/** The fields of a key. A person's own key has no limits or priority, as their groups give those. */
function keyFields(offeredRights, hasLimits) {
  const rights = offeredRights.map((value) => checkbox(value, { value, defaultChecked: RIGHTS[value] }));
  const texts = Object.entries(TEXTS).map(([id, [label, placeholder]]) => ({
    id,
    label,
    box: input({ placeholder }),
  }));
  const limits = Object.entries(hasLimits ? LIMITS : {}).map(([id, label]) => {
    return { id, label, box: input({ type: "number", min: 1, placeholder: "no limit" }) };
  });
  const priority = hasLimits && select({ normal: "normal", low: "low", high: "high" });
  return {
    fields: [...[...texts, ...limits].map(({ label, box }) => field(label, box)), priority && field("Priority", priority)],
    rights: elementWith(
      "div.row",
      { role: "group", ariaLabel: "Rights" },
      element("span.quiet", "Rights"),
      rights.map((r) => r.node),
    ),
    /** An empty field gives null. */
    read() {
      const values = { allow: rights.filter(({ box }) => box.checked).map(({ box }) => box.value) };
      for (const { id, box } of texts) values[id] = box.value.trim() || null;
      for (const { id, box } of limits) values[id] = box.value ? Number(box.value) : null;
      return priority ? { ...values, priority: priority.value } : values;
    },
    fill(key) {
      for (const { box } of rights) box.checked = key.allow.includes(box.value);
      for (const { id, box } of [...texts, ...limits]) box.value = [key[id] ?? ""].flat().join(", ");
      texts.at(-1).box.placeholder = "unchanged; or 90d, or never";
      if (priority) priority.value = key.priority;
    },
  };
}

/** `ownRights` are those of the person who makes a key for themselves. An admin's form has none. */
export function newKeyForm(ownRights, onIssued) {
  const name = input({ required: true, placeholder: ownRights ? "laptop" : "ann" });
  const offered = Object.keys(RIGHTS).filter((right) => !ownRights || ownRights.includes(right));
  const { fields, rights, read } = keyFields(offered, !ownRights);
  const submit = element("button.primary", "Create");

  async function create() {
    const wanted = { name: name.value.trim(), ...read() };
    const key = await change("POST", ownRights ? "me/keys" : "keys", wanted, { url: BASE.href });
    node.reset();
    onIssued(key);
  }

  const node = form("form.card", submit, create, element("div.fields", field("Name", name), fields), rights, submit);
  return node;
}

/** It sends only what was changed here, so that another admin's edit of the rest stands. */
export function editKeyDialog(key, onSaved) {
  const { fields, rights, read, fill } = keyFields(Object.keys(RIGHTS), !key.person);
  fill(key);
  const [before, submit] = [read(), element("button.primary", "Save")];

  async function save() {
    const isChanged = ([id, value]) => JSON.stringify(value) !== JSON.stringify(before[id]);
    const changes = Object.fromEntries(Object.entries(read()).filter(isChanged));
    if (changes.expires?.toLowerCase() === "never") changes.expires = null;
    if (Object.keys(changes).length) {
      const { notes } = await change("PATCH", `keys/${encodeURIComponent(key.name)}`, changes);
      if (notes.length) notify(`key ${key.name}`, `${key.name} is saved, but ${notes.join("; ")}.`);
    }
    dialog.close();
    onSaved();
  }

  const title = `Edit ${key.name}`;
  const buttons = element("div.row", button("Cancel", () => dialog.close()), submit);
  const body = form("form.part", submit, save, element("h3", title), element("div.fields", fields), rights, buttons);
  const dialog = elementWith("dialog.card", { ariaLabel: title, onclose: () => dialog.remove() }, body);
  document.body.append(dialog);
  dialog.showModal();
}

export function issuedKey(key, onDone) {
  const done = button("I have copied it", () => {
    node.remove();
    onDone();
  });
  const title = `The key of ${key.name} is shown only this once`;
  const node = elementWith(
    "div.card.issued",
    { tabIndex: -1, role: "group", ariaLabel: title },
    element("h3", title),
    copyable("The key", key.key),
    [...key.trust, ...key.settings].map(({ title, text }) => copyable(title, text)),
    key.notes.map((note) => element("p.caution", note)),
    done,
  );
  return node;
}
