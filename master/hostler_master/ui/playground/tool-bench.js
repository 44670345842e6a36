// Ranks a model's tools for a question, and calls one.

import { disclosure, field, form, input, setEnabled } from "../parts/controls.js";
import { element, elementWith, setText } from "../parts/dom.js";
import { pretty } from "../parts/exact-json.js";
import { parametersOf } from "./schema.js";
import { resultView } from "./tool-result.js";
import { argumentsIn, callTool, chooseTools, savingOf, whyNoTools } from "./tools.js";

const MAX_KEPT_FORMS = 100;
const MAX_DESCRIPTION = 300;

export function toolBench(rights) {
  let model = "";
  let ranking = new AbortController();
  // A form is bound to one tool of one model for good, and keeps its arguments and its result.
  const forms = new Map();
  const [hint, saving, ranked] = [element("p.quiet"), element("div"), element("ol.ranked")];
  const question = input({
    ariaLabel: "Question",
    placeholder: "Something that needs a tool",
    required: true,
    className: "grow",
  });
  const submit = element("button.primary", "Rank");

  async function rank() {
    const [asked, { signal }] = [model, ranking];
    const choice = await chooseTools({ model: asked, query: question.value }, signal).catch((error) => {
      if (!signal.aborted) throw error;
    });
    if (signal.aborted) return;
    saving.replaceChildren(savingOf(choice));
    ranked.replaceChildren(...choice.tools.map((tool) => toolItem(tool, formFor(asked, tool))));
  }

  function formFor(owner, tool) {
    const key = JSON.stringify([owner, tool.name, tool.inputSchema]);
    const kept = forms.get(key) ?? callForm(owner, tool);
    forms.delete(key);
    forms.set(key, kept);
    if (forms.size > MAX_KEPT_FORMS) forms.delete(forms.keys().next().value);
    return kept;
  }

  const asking = form("form.stack", submit, rank, element("div.row", question, submit));
  return {
    node: elementWith(
      "div.card",
      { role: "group", ariaLabel: "Tools" },
      element("h2", "Rank and call tools"),
      hint,
      asking,
      saving,
      ranked,
    ),
    setModel(latest) {
      const obstacle = whyNoTools(rights, latest);
      setText(hint, obstacle || "See which tools a model would be sent for a question, and try one.");
      setEnabled(submit, !obstacle);
      if (latest.name === model) return;
      model = latest.name;
      ranking.abort();
      ranking = new AbortController();
      for (const part of [saving, ranked, asking.querySelector(".error")]) part.replaceChildren();
    },
  };
}

/** Pressing a tool only ever opens it, so that nothing typed or returned goes out of sight. */
function toolItem(tool, calling) {
  const wasOpen = calling.hidden === false;
  const opener = disclosure("button.tool", calling);
  const description = typeof tool.description === "string" ? tool.description : "";
  const ellipsis = description.length > MAX_DESCRIPTION ? "…" : "";
  opener.append(
    element("code", tool.name),
    element("span.quiet", description.slice(0, MAX_DESCRIPTION) + ellipsis),
  );
  opener.onclick = () => opener.toggle(true);
  opener.toggle(wasOpen);
  return element("li", opener, calling);
}

function callForm(model, tool) {
  const parameters = parametersOf(tool.inputSchema);
  const blanks = parameters.filter((each) => each.isRequired).map(({ name, blank }) => [name, blank]);
  const typed = elementWith("textarea", { spellcheck: false, rows: Math.min(blanks.length + 2, 10) });
  typed.value = pretty(Object.fromEntries(blanks));
  const submit = element("button.primary", "Call");
  const outcome = elementWith("div", { role: "status" });

  async function call() {
    const args = argumentsIn(typed.value);
    outcome.replaceChildren(element("p.quiet", "Running…"));
    try {
      outcome.replaceChildren(resultView(await callTool(model, tool.name, args)));
    } catch (error) {
      outcome.replaceChildren();
      throw error;
    }
  }

  const hints = parameters.map(({ name, hint }) =>
    element("li", element("code", name), " ", element("span.quiet", hint)),
  );
  const node = form(
    "form.stack",
    submit,
    call,
    element("ul.parameters", hints),
    field(`Arguments for ${tool.name}`, typed),
    element("div.row", submit, element("span.quiet.grow", `on ${model}`)),
    outcome,
  );
  node.hidden = true;
  return node;
}
