// Reads one streamed chat completion.

import { ApiError, errorIn, jsonOf, send, slowly, translated } from "../api.js";

/**
 * Calls `onText(text, isThought)` as the reply arrives.
 * Gives its `content`, `calls`, `finish` reason and any `usage`.
 */
export function streamCompletion(request, { key, signal }, onText) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  return slowly(async () => {
    const response = await send("POST", "v1/chat/completions", { body, key, signal });
    const reply = { content: "", calls: new Map(), finish: null, usage: null };
    if (!response.headers.get("content-type")?.startsWith("text/event-stream")) {
      const whole = await jsonOf(response); // some servers ignore `stream`
      addChunk(reply, whole, onText);
      return reply;
    }
    for await (const data of eventsIn(response)) {
      if (data === "[DONE]") return reply;
      addChunk(reply, chunkIn(data), onText);
    }
    if (!reply.finish) throw new ApiError("The reply broke off before its end.");
    return reply;
  });
}

function chunkIn(data) {
  try {
    return JSON.parse(data);
  } catch {
    throw new ApiError("The model's server sent an event that is not JSON.");
  }
}

function addChunk(reply, chunk, onText) {
  if (chunk.error) throw new ApiError(errorIn(chunk));
  const [choice] = chunk.choices ?? [];
  const delta = choice?.delta ?? choice?.message ?? {};
  const thought = delta.reasoning_content ?? delta.reasoning;
  reply.usage = chunk.usage ?? reply.usage;
  reply.finish = choice?.finish_reason ?? reply.finish;
  if (thought) onText(String(thought), true);
  if (delta.content) {
    reply.content += delta.content;
    onText(String(delta.content), false);
  }
  for (const [position, piece] of (delta.tool_calls ?? []).entries()) {
    const index = piece.index ?? piece.id ?? position;
    if (!reply.calls.has(index)) reply.calls.set(index, { id: "", name: "", arguments: "" });
    const call = reply.calls.get(index);
    const given = piece.function?.arguments ?? "";
    call.id ||= piece.id ?? "";
    call.name ||= piece.function?.name ?? "";
    call.arguments += typeof given === "string" ? given : JSON.stringify(given);
  }
}

/** The data of each event. Engines put it on one line. */
async function* eventsIn(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await translated(reader.read());
    const lines = (done ? "\n" : value).split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines)
      if (line.startsWith("data:") && line.slice(5).trim()) yield line.slice(5).trim();
    if (done) return;
  }
}
