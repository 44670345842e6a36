// Declares a model from the hub, as `hostler model apply` does.

import { change, get, slowly } from "../api.js";
import { cluster } from "../cluster.js";
import { field, form, input, select } from "../parts/controls.js";
import { element } from "../parts/dom.js";

const ENGINES = { "llama.cpp": "llama.cpp", koboldcpp: "KoboldCpp", vllm: "vLLM", sglang: "SGLang" };

/** People type an `hf:` name, or copy a repository's name or address from the hub. The master takes each. */
function suggestedName(reference) {
  const named = reference.replace(/^(hf:(\/\/)?|(https?:\/\/)?(www\.)?(hf|huggingface)\.co\/)/i, "");
  const repository = named.match(/^[\w.-]+\/([\w.-]+)/)?.[1];
  return (repository ?? "").toLowerCase().replace(/[-_.]gguf$/, "");
}

export function addForm(rights, onAdded) {
  if (!rights.administers) return element("p.empty", "Adding a model needs an admin key. Press “Use a key”.");
  const weights = input({ required: true, placeholder: "hf:Qwen/Qwen3-8B-GGUF:Q4_K_M" });
  const name = input({});
  const replicas = input({ type: "number", min: 0, defaultValue: 0 });
  const context = input({ type: "number", min: 1, placeholder: "the engine's own" });
  const engine = select(ENGINES);
  const submit = element("button.primary", "Add");
  weights.oninput = () => (name.placeholder = suggestedName(weights.value.trim()));

  async function add() {
    const reference = weights.value.trim();
    const chosen = name.value.trim() || suggestedName(reference);
    if (/^\.*$/.test(chosen)) throw new Error("Give the weights as hf:ORG/REPO:QUANT, and the model a name.");
    if (cluster.model(chosen) || (await isDeclared(chosen))) {
      throw new Error(
        `There is a model named ${chosen}. Choose another name, or change it with “hostler model apply”.`,
      );
    }
    const document = { weights: reference, engine: engine.value, replicas: Number(replicas.value) };
    if (context.value) document.context = Number(context.value);
    await slowly(() => change("PUT", `declarations/${encodeURIComponent(chosen)}`, document));
    node.reset();
    name.placeholder = "";
    cluster.refreshSoon();
    onAdded(chosen);
  }

  const fields = element(
    "div.fields",
    element("div.double", field("Weights on the hub", weights)),
    field("Name", name),
    field("Engine", engine),
    field("Replicas to keep loaded", replicas),
    field("Context, in tokens", context),
  );
  const hint = element(
    "span.quiet.grow",
    "Every node with models.from_master set to hub or any downloads it.",
  );
  const node = form("form.card", submit, add, fields, element("div.row", submit, hint));
  return node;
}

/** A PUT would replace it, and the page's copy may be a moment old. */
async function isDeclared(name) {
  return (await get("declarations")).data.some((declaration) => declaration.name === name);
}
