// Makes a key, and shows its secret this once.

import { BASE, change } from "../api.js";
import { button, checkbox, copyable, field, form, input, select } from "../parts/controls.js";
import { element, elementWith } from "../parts/dom.js";

const RIGHTS = { inference: true, tools: true, monitor: false, admin: false };
const TEXTS = {
  models: ["Only these models", "all; or qwen*, llama*"],
  tools: ["Only these tools", "all; or get_*"],
  expires: ["Expires after", "never; or 90d"],
};
const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_day: "Tokens a day",
  concurrency: "Requests at once",
};

export function newKeyForm(onIssued) {
  const name = input({ required: true, placeholder: "ann" });
  const rights = Object.entries(RIGHTS).map(([value, defaultChecked]) =>
    checkbox(value, { value, defaultChecked }),
  );
  const texts = Object.entries(TEXTS).map(([id, [label, placeholder]]) => ({
    id,
    label,
    box: input({ placeholder }),
  }));
  const limits = Object.entries(LIMITS).map(([id, label]) => {
    return { id, label, box: input({ type: "number", min: 1, placeholder: "no limit" }) };
  });
  const priority = select({ normal: "normal", low: "low", high: "high" });
  const submit = element("button.primary", "Create");

  async function create() {
    const allow = rights.filter(({ box }) => box.checked).map(({ box }) => box.value);
    const wanted = { name: name.value.trim(), allow, priority: priority.value };
    for (const { id, box } of texts) if (box.value.trim()) wanted[id] = box.value.trim();
    for (const { id, box } of limits) if (box.value) wanted[id] = Number(box.value);
    const key = await change("POST", "keys", wanted, { url: BASE.href });
    node.reset();
    onIssued(key);
  }

  const fields = [...texts, ...limits].map(({ label, box }) => field(label, box));
  const node = form(
    "form.card",
    submit,
    create,
    element("div.fields", field("Name", name), fields, field("Priority", priority)),
    elementWith(
      "div.row",
      { role: "group", ariaLabel: "Rights" },
      element("span.quiet", "Rights"),
      rights.map((r) => r.node),
    ),
    submit,
  );
  return node;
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
