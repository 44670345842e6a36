// The playground: one picker of models, for a chat and for trying tools by hand.

import { get } from "../api.js";
import { field } from "../parts/controls.js";
import { element, setText } from "../parts/dom.js";
import { byName, joined } from "../parts/format.js";
import { keyedList } from "../parts/list.js";
import { repeat } from "../parts/repeat.js";
import { chatPanel } from "./chat.js";
import { toolBench } from "./tool-bench.js";

const POLL_SECONDS = 5;
const CHOSEN = "playground model";

export function playgroundView(rights) {
  let models = new Map();
  // Only the user changes this. A model that goes missing for a while stays in the picker.
  let chosen = sessionStorage.getItem(CHOSEN);
  const [picker, facts, empty] = [element("select"), element("p.quiet"), element("p.empty")];
  const showOptions = keyedList(picker, String, (name) => ({ node: new Option(name, name) }));
  const [chat, bench] = [chatPanel(rights), toolBench(rights)];
  const body = element(
    "div.part",
    element("div.stack", field("Model", picker), facts),
    element("div.pair", chat.node, bench.node),
  );
  body.hidden = true;

  function draw() {
    const names = [...new Set([...models.keys(), ...(chosen === null ? [] : [chosen])])].sort(byName);
    const hint = rights.watches ? "Add one under Models." : "Ask an admin to add one, or to widen this key.";
    setText(empty, names.length ? "" : `There is no model to try yet. ${hint}`);
    body.hidden = !names.length;
    if (!names.length) return;
    chosen ??= names.find((name) => models.get(name).chats && models.get(name).has_tools) ?? names[0];
    showOptions(names);
    if (picker.value !== chosen) picker.value = chosen;
    const model = models.get(chosen) ?? { name: chosen, isMissing: true };
    const missing = model.isMissing && "not available now";
    // The name again, as a narrow picker cuts it short.
    setText(facts, joined(chosen, missing, model.chats && "chats", model.has_tools && "has tools"));
    facts.classList.toggle("caution", Boolean(missing));
    chat.setModel(model);
    bench.setModel(model);
  }

  async function read() {
    const reply = await get("dashboard/models").catch(() => null); // the bar at the top tells of silence
    if (!reply) return;
    models = new Map(reply.data.map((model) => [model.name, model]));
    draw();
  }

  picker.onchange = () => {
    chosen = picker.value;
    sessionStorage.setItem(CHOSEN, chosen);
    draw();
  };
  return {
    node: element("section", body, empty),
    show(signal) {
      picker.onfocus = repeat(signal, POLL_SECONDS, read);
    },
  };
}
