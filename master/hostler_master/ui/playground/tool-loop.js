// One turn of a chat. The router runs no tool loop, so the page does. It draws nothing itself.

import { streamCompletion } from "./completion.js";
import { resultText } from "./tool-result.js";
import { argumentsIn, callTool, chooseTools } from "./tools.js";

const MAX_ROUNDS = 8;

let madeUpIds = 0;

/**
 * Answers the last of `messages`, and appends to them. However it ends, every call in them has a result.
 * `turn` has the `model`, the `key` for chat, whether it `usesTools`, and a `signal` that stops it.
 */
export async function runTurn(messages, turn, transcript) {
  const { model } = turn;
  const tools = turn.usesTools ? await toolsFor(messages, turn, transcript) : [];
  for (let round = 0; round < MAX_ROUNDS; round += 1) {
    const bubble = transcript.beginReply(model);
    const request = { model, messages, ...(tools.length && { tools }) };
    const reply = await streamCompletion(request, turn, bubble.addText).catch((error) => {
      bubble.end(null);
      throw error;
    });
    bubble.end(reply);
    const calls = [...reply.calls.values()].map((call) => ({
      ...call,
      id: call.id || `call_${++madeUpIds}`,
    }));
    messages.push({
      role: "assistant",
      content: reply.content,
      ...(calls.length && { tool_calls: calls.map(asSent) }),
    });
    if (!calls.length) return;
    for (const call of calls) {
      const isOffered = tools.some((tool) => tool.function.name === call.name);
      messages.push({
        role: "tool",
        tool_call_id: call.id,
        content: await settle(call, isOffered, turn, transcript),
      });
    }
    turn.signal.throwIfAborted();
  }
  throw new Error(`The model was still calling tools after ${MAX_ROUNDS} rounds. Send a message to go on.`);
}

async function toolsFor(messages, { model, signal }, transcript) {
  const history = messages.filter((message) => message.role === "user").map((message) => message.content);
  const query = history.pop();
  const choice = await chooseTools({ model, query, history, format: "openai" }, signal);
  transcript.addChoice(choice);
  return choice.tools;
}

/** llama-server refuses a conversation that holds arguments which are not JSON. */
function asSent({ id, name, arguments: text }) {
  let valid = "{}";
  try {
    valid = JSON.stringify(argumentsIn(text));
  } catch {
    // `settle` tells the model what was wrong with them.
  }
  return { id, type: "function", function: { name, arguments: valid } };
}

/** Gives what the model is told of its call. */
async function settle(call, isOffered, { model, signal }, transcript) {
  const card = transcript.addCall(model, call);
  try {
    if (!isOffered) throw new Error("The model was offered no such tool.");
    const args = argumentsIn(call.arguments);
    if (!(await card.isAllowed(args, signal))) return "The user declined this call.";
    const result = await callTool(model, call.name, args, signal);
    card.showResult(result);
    return resultText(result);
  } catch (error) {
    const cause =
      error.name === "AbortError" ? "The user stopped waiting. The call may have run." : error.message;
    card.showFailure(cause);
    return `Error: ${cause}`;
  }
}
