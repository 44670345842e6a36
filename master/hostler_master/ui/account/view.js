// What is the visitor's own: keys, secrets, accounts with MCP servers, and MCP clients.

import { BASE, change } from "../api.js";
import { keyList } from "../keys/view.js";
import { changing } from "../parts/changing.js";
import { form, input } from "../parts/controls.js";
import { cell, element, setBadge, setText } from "../parts/dom.js";
import { dateAndTime } from "../parts/format.js";
import { listing } from "../parts/listing.js";
import { notify } from "../parts/notices.js";

const LINK = "#connect=";

export function accountView(rights) {
  const hasTools = rights.usesTools && rights.servesTools;
  const parts = [
    rights.hasSession && keyList(rights, true),
    hasTools && secretList(),
    hasTools && connectionList(),
    hasTools && rights.hasSession && clientList(),
  ].filter(Boolean);
  const nodes = parts.map((part) => part.node);
  return { node: element("section.live", nodes), show: (signal) => parts.forEach((part) => part.show(signal)) };
}

/** Follows the link in a tool's error. The master checks that it was made for this visitor. */
export function followLink() {
  if (!location.hash.startsWith(LINK)) return;
  const link = location.hash.slice(LINK.length);
  history.replaceState(null, "", "#account");
  connect({ link }).catch((error) => notify("link", `Could not connect. ${error.message}`));
}

async function connect(wanted) {
  location.assign((await change("POST", "me/connections", wanted)).url);
}

function secretList() {
  return listing({
    title: "Secrets",
    route: "me/secrets",
    columns: { Secret: "", State: "state", Value: "", Actions: "actions single" },
    keyOf: (secret) => secret.name,
    makeRow: secretRow,
    whenEmpty: "No MCP server asks for a secret of yours.",
  });
}

function secretRow({ name }, readSoon) {
  const [servers, badge] = [element("p.quiet"), element("span")];
  const route = `me/secrets/${encodeURIComponent(name)}`;
  const box = input({ type: "password", required: true, className: "grow", ariaLabel: `Value of ${name}` });
  const submit = Object.assign(element("button", "Save"), { ariaLabel: `Save ${name}` });
  async function save() {
    await change("PUT", route, { value: box.value });
    box.value = "";
    readSoon();
  }
  const remove = changing("Delete", name, () => change("DELETE", route), readSoon, `Delete your ${name}?`);
  const value = cell("Value");
  value.append(form("form.row", submit, save, box, submit));
  const who = element("td.name", element("strong", name), servers);
  return {
    cells: [who, element("td.state", badge), value, element("td.actions.single", remove)],
    update(secret) {
      setText(servers, secret.servers.length ? `for ${secret.servers.join(", ")}` : "no server asks for it");
      setBadge(badge, secret.is_set ? "set" : "not set");
      box.placeholder = secret.is_set ? "a new value" : "its value";
      remove.hidden = !secret.is_set;
    },
  };
}

function connectionList() {
  return listing({
    title: "Connected accounts",
    route: "me/connections",
    columns: { Server: "", State: "state", Actions: "actions" },
    keyOf: (server) => server.id,
    makeRow: connectionRow,
    whenEmpty: "No MCP server asks you to sign in.",
  });
}

function connectionRow({ id, name, host }, readSoon) {
  const badge = element("span");
  const start = changing("Connect", name, () => connect({ id }), readSoon);
  const end = changing("Disconnect", name, () => change("DELETE", `me/connections/${id}`), readSoon);
  const who = element("td.name", element("strong", name), element("p.quiet", host));
  return {
    cells: [who, element("td.state", badge), element("td.actions", start, end)],
    update({ is_connected: isConnected }) {
      setBadge(badge, isConnected ? "connected" : "not connected");
      [start.hidden, end.hidden] = [isConnected, !isConnected];
    },
  };
}

function clientList() {
  return listing({
    title: "MCP clients",
    route: "me/clients",
    columns: { Client: "", Allowed: "date", Actions: "actions single" },
    keyOf: (client) => client.id,
    makeRow({ id, name, model, created_at: createdAt }, readSoon) {
      const allowed = cell("Allowed", "td.date");
      setText(allowed, dateAndTime(createdAt));
      const revoke = changing("Revoke", name, () => change("DELETE", `me/clients/${id}`), readSoon);
      const who = element("td.name", element("strong", name), element("p.quiet", `the tools of ${model}`));
      return { cells: [who, allowed, element("td.actions.single", revoke)] };
    },
    whenEmpty: `You have let no client in. Give one ${new URL("router/mcp/", BASE)}ID, with a model's ID.`,
  });
}
