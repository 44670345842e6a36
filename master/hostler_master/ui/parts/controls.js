// Buttons, fields and forms.

import { element, elementWith, setText } from "./dom.js";

const DOUBLE_PRESS_MILLISECONDS = 500;
let lastId = 0;

/** By aria-disabled, as the `disabled` attribute would throw the focus back to the top of the page. */
export function setEnabled(node, isEnabled) {
  node.ariaDisabled = isEnabled ? null : "true";
}

export function button(text, onPress, selector = "button") {
  const made = elementWith(selector, { type: "button" }, text);
  made.onclick = (event) => {
    if (!made.ariaDisabled) onPress(event);
  };
  return made;
}

/**
 * A button whose work runs once for each press that was meant. The work may be over before the second half of
 * a double click or a double Enter arrives, so being busy is not enough.
 */
export function action(text, work, selector = "button") {
  const made = button(
    text,
    whileIdle(() => made, work),
    selector,
  );
  ignoreRepeats(made);
  return made;
}

/** A form that runs `work` as an action does, and shows what it throws. `submit` is one of its children. */
export function form(selector, submit, work, ...children) {
  const fault = elementWith("p.error", { role: "alert" });
  const made = element(selector, ...children, fault);
  bindForm(made, submit, fault, work);
  return made;
}

export function bindForm(node, submit, fault, work) {
  const run = whileIdle(
    () => submit,
    async () => {
      setText(fault, "");
      try {
        await work();
      } catch (error) {
        setText(fault, error.message);
      }
    },
  );
  ignoreRepeats(submit, node);
  node.onsubmit = (event) => {
    event.preventDefault();
    if (!submit.ariaDisabled) run();
  };
}

function whileIdle(nodeOf, work) {
  return async () => {
    const node = nodeOf();
    if (node.ariaBusy) return;
    node.ariaBusy = "true";
    try {
      await work();
    } finally {
      node.ariaBusy = null;
    }
  };
}

/** A press of a key counts as a repeat unless something was typed in `fields` since the last. */
function ignoreRepeats(node, fields = node) {
  const swallow = (event) => {
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  let lastKeyPress = -Infinity;
  const onClick = (event) => {
    const isByKey = event.detail === 0;
    if (isByKey ? event.timeStamp - lastKeyPress < DOUBLE_PRESS_MILLISECONDS : event.detail > 1) swallow(event);
    if (isByKey) lastKeyPress = event.timeStamp;
  };
  fields.addEventListener("input", () => (lastKeyPress = -Infinity));
  node.addEventListener("click", onClick, { capture: true });
  node.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && swallow(event));
}

/** A button that shows and hides `panel`. */
export function disclosure(selector, panel, onToggle = () => {}) {
  const made = button("", () => made.toggle(panel.hidden), selector);
  made.toggle = (isOpen) => {
    panel.hidden = !isOpen;
    made.ariaExpanded = String(isOpen);
    onToggle(isOpen);
  };
  panel.hidden = true;
  made.ariaExpanded = "false";
  return made;
}

/** A button that shows `panel`, and puts the focus in its first field. */
export function formOpener(text, panel) {
  const made = disclosure(
    "button.primary",
    panel,
    (isOpen) => isOpen && panel.querySelector("input")?.focus(),
  );
  setText(made, text);
  return made;
}

export function input(properties) {
  return elementWith("input", {
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: false,
    ...properties,
  });
}

/** `options` maps each value to its text. */
export function select(options, properties = {}) {
  const choices = Object.entries(options).map(([value, text]) => new Option(text, value));
  return elementWith("select", properties, choices);
}

/** Offers the keys of `table`. */
export function selectAmong(table, ariaLabel) {
  return select(Object.fromEntries(Object.keys(table).map((name) => [name, name])), { ariaLabel });
}

export function field(label, control) {
  control.id = `field-${++lastId}`;
  return element("div.field", elementWith("label", { htmlFor: control.id }, label), control);
}

export function checkbox(label, properties = {}) {
  const box = input({ type: "checkbox", ...properties });
  return { box, node: element("label.check", box, label) };
}

/** Resolves to whether the user agreed. Unlike `confirm`, it lets the page go on updating. */
export function agrees(question, verb) {
  const dialog = elementWith(
    "dialog.card",
    { ariaLabel: question },
    element("p", question),
    element(
      "div.row",
      button("Cancel", () => dialog.close()),
      action(verb, () => dialog.close("yes"), "button.danger"),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

/** A titled block of text with a button that copies it. */
export function copyable(title, text) {
  const block = element("pre", text);
  const copy = button("Copy", () => {
    // navigator.clipboard is missing on plain HTTP, which is how most clusters are reached.
    getSelection().selectAllChildren(block);
    setText(copy, document.execCommand("copy") ? "Copied" : "Selected");
  });
  copy.ariaLabel = `Copy: ${title}`;
  return element("div.stack", element("div.row", element("span.grow.quiet", title), copy), block);
}
