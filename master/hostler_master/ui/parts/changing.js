// A row's button that changes something on the master.

import { action, agrees } from "./controls.js";
import { dismiss, notify } from "./notices.js";

/** With a `question`, it asks first. A failure becomes a notice. `onDone` runs either way. */
export function changing(verb, subject, work, onDone, question) {
  const label = `${verb} ${subject}`;
  const made = action(verb, async () => {
    if (question && !(await agrees(question, verb))) return;
    dismiss(label);
    await work().catch((error) => notify(label, `Could not ${verb.toLowerCase()} ${subject}. ${error.message}`));
    onDone();
  });
  made.ariaLabel = label;
  return made;
}
