// Every name and result from the cluster goes through `element`, which only makes text of strings.

const POLL_MILLISECONDS = 1000;
const $ = (id) => document.getElementById(id);
const pending = new Set(); // replicas with a load or an unload on its way
let cluster = { nodes: [], replicas: [], refused: [] };
let drawn = "";
let noticeIsFromPoll = false;

function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

function notify(message, fromPoll = false) {
  $("notice").textContent = message;
  $("notice").hidden = !message;
  noticeIsFromPoll = fromPoll;
}

function showLock(locked) {
  $("unlock").hidden = !locked;
  $("cluster").hidden = $("totals").hidden = locked;
  $("lock").hidden = locked || !sessionStorage.getItem("key");
  if (locked) {
    sessionStorage.removeItem("key");
    $("key").focus();
  }
}

// `body` is JSON text, so that a typed number keeps every digit.
async function request(path, body) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body });
  const reply = await response.json();
  if (response.status === 401 || response.status === 403) {
    showLock(true);
    throw new Error(key || response.status === 403 ? `Refused: ${reply.error.message}` : "");
  }
  if (reply.error) throw new Error(reply.error.message);
  return reply;
}

const admin = (route, body) => request(`/router/v1/${route}`, JSON.stringify(body));

async function mcp(model, method, params) {
  const body = `{"jsonrpc": "2.0", "id": 1, "method": "${method}", "params": ${params}}`;
  return (await request(`/router/mcp?${new URLSearchParams({ model })}`, body)).result;
}

// The cluster

function badge(state) {
  const made = element("span.state", state);
  made.dataset.state = state;
  return made;
}

const nameOf = (replica) => replica.public_id ?? replica.local_id;
const errors = (texts) => texts.filter(Boolean).map((text) => element("p.error", text));
const activity = ({ leases, queued }) => `${leases} running` + (queued ? `, ${queued} queued` : "");

function nodeCard(node) {
  const here = cluster.replicas.filter(
    (replica) => replica.node_id === node.node_id && ["ready", "loading", "unresponsive"].includes(replica.state),
  );
  const tile = (label, holders) =>
    element(holders.length ? "div.gpu.taken" : "div.gpu", element("small", label), holders.map(nameOf).join(", ") || "free");
  const tiles = node.gpus.map((gpu) => tile(`GPU ${gpu}`, here.filter((replica) => replica.gpus.includes(gpu))));
  const unplaced = here.filter((replica) => !replica.gpus.length);
  if (unplaced.length || !tiles.length) tiles.push(tile(tiles.length ? "CPU" : "Whole machine", unplaced));
  return element(
    "article.card",
    element("div.row", element("h3.grow", node.node_id), badge(node.state)),
    element("div.gpus", tiles),
    element("p.quiet", `${activity(node)} · ranks by ${node.ranking}`),
    errors([node.error, node.ranking_error]),
  );
}

function loadButton(replica) {
  const verb = replica.loaded ? "Unload" : "Load";
  const place = JSON.stringify([replica.public_id, replica.node_id]);
  const button = element("button", verb);
  button.ariaLabel = `${verb} ${replica.public_id} on ${replica.node_id}`;
  button.disabled = pending.has(place);
  button.onclick = async () => {
    pending.add(place);
    draw();
    await admin(verb.toLowerCase(), { model: replica.public_id, node_id: replica.node_id }).then(
      () => notify(""),
      (error) => notify(error.message),
    );
    pending.delete(place);
    await refresh();
  };
  return button;
}

function replicaRow(replica) {
  const idle = replica.state === "stopped" && !replica.model_hash ? "tools only" : replica.state;
  return element(
    "div",
    element(
      "div.row",
      element("span.grow", replica.node_id ?? "no node"),
      replica.leases || replica.queued ? element("span.quiet", activity(replica)) : null,
      badge(replica.disabled ? "disabled" : replica.resting ? "resting" : idle),
      replica.model_hash && (replica.available || replica.loaded) && loadButton(replica),
    ),
    errors([replica.error, ...Object.entries(replica.tool_errors).map((entry) => entry.join(": "))]),
  );
}

function modelEntry(name) {
  const replicas = cluster.replicas.filter((replica) => nameOf(replica) === name);
  const { size, capabilities, aliases, differs } = replicas[0];
  const facts = [size >= 5e7 && `${(size / 1e9).toFixed(1)} GB`, ...capabilities, ...aliases.map((id) => `also ${id}`)];
  return element(
    "article",
    element("div.row", element("h3.grow", name), element("span.quiet", facts.filter(Boolean).join(" · "))),
    Object.entries(differs).map(([other, fields]) => element("p.quiet", `Differs from ${other} in ${fields.join(", ")}`)),
    replicas.map(replicaRow),
  );
}

function draw() {
  // Drawing the same thing again would take the focus, and any selection, from the user.
  const state = JSON.stringify([cluster, [...pending]]);
  if (state === drawn) return;
  drawn = state;
  const { nodes, replicas } = cluster;
  const names = [...new Set(replicas.map(nameOf))];
  const sum = (field) => nodes.reduce((total, node) => total + node[field], 0);
  const totals = {
    "nodes up": `${nodes.filter((node) => node.available).length} of ${nodes.length}`,
    models: names.length,
    running: sum("leases"),
    queued: sum("queued"),
  };
  const orElse = (items, hint) => (items.length ? items : [element("p.quiet", hint)]);
  $("totals").replaceChildren(
    ...Object.entries(totals).map(([label, value]) => element("div", element("dt", label), element("dd", value))),
  );
  $("nodes").replaceChildren(...orElse(nodes.map(nodeCard), "No node has joined yet."), ...errors(cluster.refused));
  $("models").replaceChildren(...orElse(names.map(modelEntry), "Add a .kcpps file to a node's folder of models."));
  offerModels([...new Set(replicas.filter((r) => r.mcp_enabled && r.public_id && !r.disabled).map(nameOf))]);
}

function offerModels(names) {
  const select = $("model");
  if (JSON.stringify(names) === JSON.stringify([...select.options].map((option) => option.value))) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === select.value)));
}

async function refresh() {
  try {
    const [nodes, replicas] = await Promise.all([admin("nodes"), admin("models")]);
    const refused = nodes.refused.map((one) => `${one.node_id ?? "A node"} at ${one.address} is refused: ${one.reason}`);
    cluster = { nodes: nodes.data, replicas: replicas.data, refused };
    if (noticeIsFromPoll || nodes.store_error) notify(nodes.store_error ?? "", true);
    draw();
    return true;
  } catch (error) {
    notify($("unlock").hidden ? `The master does not answer: ${error.message}` : error.message, true);
    return false;
  }
}

async function poll() {
  if ($("unlock").hidden && !document.hidden && (await refresh()) && $("unlock").hidden) showLock(false);
  setTimeout(poll, POLL_MILLISECONDS);
}

// The playground

function show(text, failed) {
  Object.assign($("output"), { textContent: text, hidden: !text, className: failed ? "error" : "" });
}

function onSubmit(form, work) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    const button = form.querySelector("button");
    button.disabled = true;
    show("");
    await work().catch((error) => show(error.message, true));
    button.disabled = false;
  };
}

function blankArguments({ properties = {}, required = [] }) {
  const blanks = { string: "", integer: 0, number: 0, boolean: false, array: [], object: {} };
  const blank = (schema) => schema?.enum?.[0] ?? blanks[schema?.type] ?? null;
  return Object.fromEntries(required.map((name) => [name, blank(properties[name])]));
}

function toolItem(model, tool) {
  const button = element("button", element("code", tool.name), element("span.quiet", tool.description?.slice(0, 240)));
  button.onclick = () => {
    for (const other of $("ranked").querySelectorAll("button")) other.ariaPressed = other === button;
    $("tool").textContent = tool.name;
    $("arguments").value = JSON.stringify(blankArguments(tool.inputSchema), null, 2);
    $("call").hidden = false;
    show("");
    onSubmit($("call"), () => call(model, tool.name, $("arguments").value));
  };
  return element("li", button);
}

async function call(model, name, typed) {
  JSON.parse(typed); // only to refuse text that is not one JSON value
  const result = await mcp(model, "tools/call", `{"name": ${JSON.stringify(name)}, "arguments": ${typed}}`);
  const text = result.content.map((part) => part.text ?? `[${part.mimeType ?? part.type}]`).join("\n");
  show(text || JSON.stringify(result.structuredContent ?? "no output", null, 2), result.isError);
}

onSubmit($("ask"), async () => {
  const model = $("model").value;
  const [catalog, best] = await Promise.all([
    mcp(model, "tools/list", "{}"),
    admin("tools/select", { model, query: $("question").value, order: "rank", on_no_match: "pinned" }),
  ]);
  const [all, sent] = [catalog, best].map(({ tools }) => Math.round(JSON.stringify(tools).length / 4));
  const saved = best.tools.length ? all - sent : 0;
  $("saving").querySelector("p").textContent = best.tools.length
    ? `${best.tools.length} of ${catalog.tools.length} tools fit: about ${saved.toLocaleString()} of ${all.toLocaleString()} tokens saved`
    : `No tool matches, so a client would be sent all ${catalog.tools.length}.`;
  $("saving").querySelector("progress").value = saved / all;
  $("saving").hidden = false;
  $("call").hidden = true;
  $("ranked").replaceChildren(...best.tools.map((tool) => toolItem(model, tool)));
});

onSubmit($("unlock"), async () => {
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  if (await refresh()) showLock(false);
});

$("lock").onclick = () => showLock(true);
poll();
