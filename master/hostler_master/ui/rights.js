// What the page offers to a visitor. The master checks every request itself.

import { get } from "./api.js";

/** Throws, with the master's reason, for a key that is wrong, revoked or expired. */
export async function rightsOf(key) {
  const visitor = await get("dashboard/visitor", {}, key);
  const byKey = (right) => visitor.rights.includes(right);
  const atAll = (right) => byKey(right) || visitor.keyless_rights.includes(right);
  return {
    name: visitor.name,
    hasSession: visitor.has_session,
    sessionRefusal: visitor.session_refusal,
    signInUrl: visitor.sign_in_url,
    publicUrl: visitor.public_url,
    granted: visitor.rights,
    watches: atAll("monitor"),
    // Even where anyone may, a page that was given a monitor key stays read-only.
    steers: visitor.name ? byKey("admin") : atAll("admin"),
    administers: byKey("admin"),
    inspects: byKey("monitor") && !visitor.has_patterns, // the list of keys
    hasUsage: atAll("monitor") || visitor.is_named,
    chats: atAll("inference"),
    usesTools: byKey("tools"),
    servesTools: visitor.serves_tools,
  };
}

/** Says what a key that cannot see the cluster is good for. */
export function explainLimits(rights) {
  const has = `The key “${rights.name}” has only ${rights.granted.join(" and ")}`;
  const opens = rights.hasUsage ? "the playground and its own usage" : "the playground alone";
  return `${has}, so it opens ${opens}. To see the cluster, use an admin key or a monitor key.`;
}
