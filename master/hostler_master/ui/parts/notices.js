// What the page has to say wherever it is scrolled: one bar of warnings, and messages that can be dismissed.

import { button } from "./controls.js";
import { element, setText } from "./dom.js";

const MAX_NOTICES = 4;
const warnings = new Map();
const notices = new Map();

/** A warning stays until `warn` is called for its subject with no text. */
export function warn(subject, text) {
  if (text) warnings.set(subject, text);
  else warnings.delete(subject);
  const bar = document.getElementById("warning");
  setText(bar, [...new Set(warnings.values())].join(" "));
  bar.hidden = !warnings.size;
}

/** Replaces any earlier message on `subject`. It goes by itself once `isOver` is true. */
export function notify(subject, text, isOver = () => false) {
  dismiss(subject);
  const node = element(
    "div.notice.row",
    element("span.grow", text),
    button("Dismiss", () => dismiss(subject)),
  );
  notices.set(subject, { node, isOver });
  document.getElementById("notices").append(node);
  if (notices.size > MAX_NOTICES) dismiss(notices.keys().next().value);
}

export function dismiss(subject) {
  notices.get(subject)?.node.remove();
  notices.delete(subject);
}

export function dismissWhatIsOver() {
  for (const [subject, { isOver }] of notices) if (isOver()) dismiss(subject);
}
