// Ranking and calling a model's tools.

import { ApiError, postExactly } from "../api.js";
import { element, elementWith } from "../parts/dom.js";
import { isObject, parseExactly } from "../parts/exact-json.js";
import { count, plural } from "../parts/format.js";

const CHARACTERS_IN_A_TOKEN = 4;

async function mcp(model, method, params, signal) {
  const message = { jsonrpc: "2.0", id: 1, method, params };
  const once = method === "tools/call";
  return (await postExactly("router/mcp", message, { query: { model }, signal, once })).result;
}

/** Gives the tools that fit, best first, and the whole `catalog`. `wanted` is a body for tools/select. */
export async function chooseTools(wanted, signal) {
  const body = { ...wanted, order: "rank", on_no_match: "pinned" };
  const { tools } = await postExactly("router/v1/tools/select", body, { signal });
  return { tools, catalog: (await mcp(wanted.model, "tools/list", {}, signal)).tools };
}

/** It runs at most once. If the answer is lost, only the user can know whether that is safe. */
export async function callTool(model, name, args, signal) {
  try {
    return await mcp(model, "tools/call", { name, arguments: args }, signal);
  } catch (error) {
    if (error instanceof ApiError && !error.status) error.message += " The call may have run.";
    throw error;
  }
}

export function argumentsIn(text) {
  let value;
  try {
    value = parseExactly(text.trim() || "{}");
  } catch (error) {
    throw new Error(`The arguments are not JSON: ${error.message}`, { cause: error });
  }
  if (!isObject(value)) throw new Error('The arguments must be one JSON object, such as {"city": "Oslo"}.');
  return value;
}

/** Why this page cannot use the model's tools, or "". */
export function whyNoTools(rights, model) {
  if (!rights.servesTools) return "Tools are off on this master. Set mcp.enabled in its config.";
  if (!rights.usesTools) return "Tools need a key with the right “tools”, or an admin key.";
  if (!model.has_tools && !model.isMissing)
    return "This model has no tools. Name a toolset in its file to give it some.";
  return "";
}

/** Of what a model is sent, whichever format the tools are in. */
function tokensIn(tools) {
  const parts = tools.map((tool) => {
    const { name, description, inputSchema, parameters } =
      isObject(tool.function) && !tool.name ? tool.function : tool;
    return { name, description, parameters: inputSchema ?? parameters };
  });
  return Math.round(JSON.stringify(parts).length / CHARACTERS_IN_A_TOKEN);
}

export function savingOf({ tools, catalog }) {
  if (!tools.length) {
    return element(
      "p.quiet",
      `No tool fits, out of ${count(catalog.length)}. Try the words of a tool's description.`,
    );
  }
  const all = tokensIn(catalog);
  const saved = Math.max(all - tokensIn(tools), 0);
  const chosen = `${count(tools.length)} of ${plural(catalog.length, "tool")} chosen`;
  return element(
    "div.saving",
    element("p.quiet", `${chosen}: about ${count(saved)} of ${count(all)} tokens saved`),
    elementWith("progress", { max: all, value: saved, ariaLabel: "Tokens saved" }),
  );
}
