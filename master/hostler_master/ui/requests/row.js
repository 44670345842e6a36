// One finished request, with a timeline of where its time went.

import { disclosure } from "../parts/controls.js";
import { cell, element, elementWith, setBadge, setText } from "../parts/dom.js";
import { count, duration, joined, timeOfDay } from "../parts/format.js";

export const COLUMNS = {
  Time: "time",
  Request: "",
  Key: "key",
  Status: "state",
  Tokens: "number",
  Timeline: "timeline",
};

const CLIENT_LEFT = 499;
const WORK = { infer: "generating", call_tool: "in the tool", select_tools: "ranking" };

/** `opened` has the request while its details are shown. */
export function requestRow(request, opened) {
  const phases = phasesOf(request);
  const wide = elementWith("td", { colSpan: Object.keys(COLUMNS).length });
  const detailsRow = element("tr.details", wide);
  const opener = disclosure("button.opener", detailsRow, (isOpen) => {
    opened[isOpen ? "add" : "delete"](request);
    wide.replaceChildren(...(isOpen ? details(request, phases) : []));
  });
  setText(opener, timeOfDay(request.time));
  const [key, tokens, badge] = [cell("Key", "td.key"), cell("Tokens", "td.number"), element("span")];
  setText(key, request.key ?? "–");
  const total = request.prompt_tokens + request.completion_tokens;
  setText(tokens, total ? `${request.tokens_estimated ? "~" : ""}${count(total)}` : "–");
  if (request.status === CLIENT_LEFT) setBadge(badge, "client left", "warn");
  else if (request.status >= 400) setBadge(badge, request.status, "bad");
  else if (request.error_code) setBadge(badge, "failed");
  else setBadge(badge, request.status, "good");
  const what = element(
    "td.name",
    element("bdi", request.model ?? `${request.method} ${request.path}`),
    " ",
    element("span.quiet", joined(request.model && (request.tool ?? request.path), request.node)),
    request.error && element("div.brief", element("p.error", request.error)),
  );
  const time = element(
    "td.timeline",
    element("div.row", timeline(phases), element("span", duration(request.ms))),
  );
  const cells = [element("td.time", opener), what, key, element("td.state", badge), tokens, time];
  return { node: element("tbody", element("tr", cells), detailsRow) };
}

/** In order, and adding up to the request's time. */
function phasesOf({ attempts, ms, first_token_ms: firstToken, operation }) {
  const phases = [];
  let spent = 0;
  const add = (kind, label, length) => {
    const bounded = Math.min(length, ms - spent);
    if (bounded <= 0) return;
    phases.push({ kind, label, ms: bounded });
    spent += bounded;
  };
  add("master", "in the master", ms - attempts.reduce((total, attempt) => total + attempt.ms, 0));
  for (const attempt of attempts) {
    const end = spent + attempt.ms;
    add("queue", "queued", attempt.queue_ms);
    add("load", "loading", attempt.load_ms);
    if (attempt.error_code) add("failed", `failing on ${attempt.node}`, end - spent);
    if (attempt === attempts.at(-1) && firstToken !== null)
      add("prompt", "to the first token", firstToken - spent);
    add("work", WORK[operation] ?? "on the node", end - spent);
  }
  return phases;
}

function coloured(selector, phase, ...children) {
  const node = element(selector, ...children);
  node.style.setProperty("--colour", `var(--phase-${phase.kind})`);
  return node;
}

function timeline(phases) {
  const segments = phases.map((phase) => {
    const node = coloured("span", phase);
    node.style.flexGrow = phase.ms;
    node.title = `${phase.label}: ${duration(phase.ms)}`;
    return node;
  });
  return elementWith(
    "div.bar.grow",
    { role: "img", ariaLabel: segments.map(({ title }) => title).join(", ") },
    segments,
  );
}

function details(request, phases) {
  const { attempts, prompt_tokens: prompt, completion_tokens: completion } = request;
  const entries = phases.map((phase) =>
    coloured("li", phase, phase.label, " ", element("span.quiet", duration(phase.ms))),
  );
  const tokens =
    (prompt || completion) && `${count(prompt)} prompt and ${count(completion)} completion tokens`;
  const facts = joined(
    `ID ${request.id}`,
    `${request.method} ${request.path}`,
    tokens,
    request.tokens_estimated && "estimated",
  );
  const failures = attempts.filter((attempt) => attempt.error && attempt.error !== request.error);
  return [
    element(
      "div.stack",
      timeline(phases),
      element("ul.legend", entries),
      element("p.quiet", facts),
      failures.map((attempt) => element("p.error", `On ${attempt.node}: ${attempt.error}`)),
      request.error && element("p.error", `${request.error_code}: ${request.error}`),
    ),
  ];
}
