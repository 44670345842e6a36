// Starts the page: finds out what the visitor may see, builds those views, and watches the connection.
//
// A view is a function from the visitor's rights to `{node, show(signal)}`. It is built once and keeps its
// state while hidden. Whatever `show` starts must end when `signal` aborts.

import { accountView, followLink } from "./account/view.js";
import { ApiError, BASE, SILENT, change, keyIn, storeKey, storedKey } from "./api.js";
import { cluster } from "./cluster.js";
import { fleetView } from "./fleet/view.js";
import { keysView } from "./keys/view.js";
import { modelsView } from "./models/view.js";
import { bindForm } from "./parts/controls.js";
import { elementWith, setText } from "./parts/dom.js";
import { isSupported } from "./parts/exact-json.js";
import { timeOfDay } from "./parts/format.js";
import { dismissWhatIsOver, notify, warn } from "./parts/notices.js";
import { repeat } from "./parts/repeat.js";
import { playgroundView } from "./playground/view.js";
import { requestsView } from "./requests/view.js";
import { explainLimits, rightsOf } from "./rights.js";

const SILENCE_SECONDS = 3;
const LAST_REFUSAL = "refusal";
const AFTER_SIGN_IN = "after sign-in";
const $ = (id) => document.getElementById(id);

let isOpen = false;
let hasSession = false;
let lastHeard = null;

function viewsFor(rights) {
  return [
    rights.watches && ["fleet", "Fleet", fleetView],
    rights.watches && ["models", "Models", modelsView],
    rights.watches && ["requests", "Requests", requestsView],
    rights.watches && ["keys", "Keys and usage", keysView],
    ["playground", "Playground", playgroundView],
    !rights.watches && rights.hasUsage && ["usage", "Usage", keysView],
    (rights.hasSession || (rights.usesTools && rights.servesTools)) && ["account", "Account", accountView],
  ].filter(Boolean);
}

function open(rights) {
  isOpen = true;
  hasSession = rights.hasSession;
  $("unlock").hidden = $("sign-in").hidden = true;
  if (sessionStorage.getItem(AFTER_SIGN_IN)) location.hash = sessionStorage.getItem(AFTER_SIGN_IN);
  sessionStorage.removeItem(AFTER_SIGN_IN);
  showVisitor(rights);
  showViews(rights);
  if (!rights.watches && !hasSession) notify("rights", explainLimits(rights));
  keepCurrent(rights);
}

function showVisitor({ name, watches, steers }) {
  const [label, button] = $("visitor").children;
  setText(label, name ? `${name}${watches && !steers ? ", read-only" : ""}` : "");
  setText(button, hasSession ? "Sign out" : name ? "Lock" : "Use a key");
  button.onclick = () => {
    if (hasSession) signOut();
    else if (name) lock("");
    else showUnlock($("unlock").hidden);
  };
  $("visitor").hidden = false;
}

function showViews(rights) {
  const views = viewsFor(rights).map(([id, title, build]) => {
    const tab = elementWith("a", { href: `#${id}` }, title);
    return { tab, title, ...build(rights) };
  });
  $("tabs").append(...views.map((view) => view.tab));
  $("views").append(...views.map((view) => view.node));
  let shown;
  window.onhashchange = () => {
    if (rights.name) followLink();
    const chosen = views.find((view) => view.tab.hash === location.hash) ?? views[0];
    for (const view of views) {
      view.node.hidden = view !== chosen;
      view.node.ariaLabel = view.title;
      view.tab.ariaCurrent = view === chosen ? "page" : null;
    }
    shown?.abort();
    shown = new AbortController();
    chosen.show(shown.signal);
  };
  window.onhashchange();
}

function keepCurrent(rights) {
  const { signal } = new AbortController();
  // Where routes need no key, only this notices that a key has ended.
  const checkKey = async () => {
    const now = await rightsOf();
    if (hasSession && !now.hasSession) lock(now.sessionRefusal);
    const isSame = JSON.stringify(now) === JSON.stringify(rights);
    warn("rights", isSame ? "" : "What this page may do has changed. Reload it.");
  };
  if (!rights.watches) return repeat(signal, 2, () => heeding(checkKey));
  repeat(signal, 10, () => checkKey().catch(lockIfRefused));
  cluster.refreshSoon = repeat(signal, 1, () => heeding(() => cluster.refresh()));
  cluster.follow(signal, () => {
    warn(
      "store",
      cluster.storeError && `The store is down, so nothing can be changed: ${cluster.storeError}`,
    );
    dismissWhatIsOver();
  });
}

/** Runs one poll. A frozen master still accepts connections, so only a timer can tell. */
async function heeding(poll) {
  const timer = setTimeout(() => setSilence(`${SILENT}.`), SILENCE_SECONDS * 1000);
  try {
    await poll();
    lastHeard = Date.now();
    setSilence("");
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    lockIfRefused(error);
    setSilence(error.status ? `The master refuses this page: ${error.message}.` : error.message);
  } finally {
    clearTimeout(timer);
  }
}

function setSilence(cause) {
  const age = isOpen && lastHeard ? ` What you see is from ${timeOfDay(lastHeard)}.` : "";
  warn("connection", cause && cause + age);
  document.body.classList.toggle("stale", Boolean(cause));
  document.title = cause ? "No answer · Hostler" : "Hostler";
}

function lockIfRefused(error) {
  if (error.status === 401 && (storedKey() || hasSession)) lock(error.message);
}

async function signOut() {
  try {
    await change("DELETE", "me/session");
    lock("");
  } catch (error) {
    lockIfRefused(error);
    notify("sign out", `You are still signed in. ${error.message}`);
  }
}

/** The page leaves for the provider, so it notes which view or link to come back to. */
function offerSignIn({ signInUrl, publicUrl }) {
  const [button, caution] = ["button", ".caution"].map((selector) => $("sign-in").querySelector(selector));
  button.onclick = () => {
    storeKey("");
    sessionStorage.setItem(AFTER_SIGN_IN, location.hash);
    location.assign(signInUrl);
  };
  if (!publicUrl && !signInUrl.startsWith(`${BASE.href}router/`)) {
    setText(caution, `A proxy is in the way. An admin must set server.public_url to ${BASE.href} first.`);
  }
  $("sign-in").hidden = false;
}

/** By loading the page again, which leaves nothing of what the key could see. */
function lock(refusal) {
  storeKey("");
  sessionStorage.setItem(LAST_REFUSAL, refusal);
  location.reload();
}

function showUnlock(isShown) {
  $("unlock").hidden = !isShown;
  if (isShown) $("key").focus();
}

async function unlock() {
  const key = keyIn($("key").value);
  const rights = await rightsOf(key);
  storeKey(key);
  $("key").value = "";
  if (isOpen) return location.reload();
  open(rights);
  $("tabs").querySelector("[aria-current]").focus();
}

function start() {
  const [submit, fault] = ["button", ".error"].map((selector) => $("unlock").querySelector(selector));
  bindForm($("unlock"), submit, fault, unlock);
  const refusal = sessionStorage.getItem(LAST_REFUSAL);
  sessionStorage.removeItem(LAST_REFUSAL);
  const starting = new AbortController();
  repeat(starting.signal, 1, () =>
    heeding(async () => {
      const rights = await rightsOf().catch((error) => {
        // Under some host names, the master answers only a page that has a key.
        if (error.status === 403 && !storedKey()) return { refusal: error.message };
        throw error;
      });
      starting.abort();
      if (rights.name || rights.watches) open(rights);
      if (!isOpen || refusal) showUnlock(true);
      if (!rights.name && rights.signInUrl) offerSignIn(rights);
      setText(fault, refusal || rights.refusal || rights.sessionRefusal);
    }),
  );
}

if (isSupported) start();
else
  warn(
    "browser",
    "This browser is too old for the dashboard. Use Chrome 117, Firefox 135, Safari 18.4 or later.",
  );
