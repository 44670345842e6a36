// What the user sees of a chat. A model's reply is shown as plain text.

import { action } from "../parts/controls.js";
import { element, elementWith, setBadge, setText } from "../parts/dom.js";
import { pretty } from "../parts/exact-json.js";
import { duration, joined, plural } from "../parts/format.js";
import { resultView } from "./tool-result.js";
import { savingOf } from "./tools.js";

export class Transcript {
  node = elementWith("div.transcript", { role: "log", ariaLabel: "Conversation", tabIndex: 0 });

  /** `home` takes the focus when a button that had it goes. */
  constructor(home) {
    this.home = home;
  }

  clear() {
    this.node.replaceChildren();
  }

  addQuestion(text) {
    this.node.append(element("p.question", text));
    this.node.scrollTop = this.node.scrollHeight;
  }

  addNote(text, selector) {
    this.#grow(() => this.node.append(element(selector, text)));
  }

  addChoice(choice) {
    const names = choice.tools.map((tool) => element("li", element("code", tool.function.name)));
    this.#grow(() => this.node.append(element("div.stack", savingOf(choice), element("ul.chips", names))));
  }

  beginReply(model) {
    const began = performance.now();
    let firstToken;
    const [thought, text, facts] = [
      element("p.thought"),
      element("p.text"),
      element("p.quiet", `Waiting for ${model}…`),
    ];
    const node = element("div.reply", thought, text, facts);
    this.#grow(() => this.node.append(node));
    return {
      addText: (piece, isThought) => {
        firstToken ??= performance.now() - began;
        setText(facts, model);
        this.#grow(() => (isThought ? thought : text).append(piece));
      },
      end: (reply) => {
        if (firstToken === undefined && (!reply || reply.calls.size)) return node.remove();
        const tokens = reply?.usage?.completion_tokens;
        const timing = firstToken === undefined ? "an empty reply" : `first token in ${duration(firstToken)}`;
        const cut = reply?.finish === "length" && "cut off at its limit";
        this.#grow(() => setText(facts, joined(model, tokens && plural(tokens, "token"), timing, cut)));
      },
    };
  }

  addCall(model, call) {
    const [badge, args, outcome] = [element("span"), element("pre", call.arguments), element("div")];
    const title = element("span.grow", element("code", call.name), " ", element("span.quiet", `on ${model}`));
    const label = { role: "group", ariaLabel: `Call of ${call.name}`, tabIndex: -1 };
    const node = elementWith("div.stack.call", label, element("div.row", title, badge), args, outcome);
    this.#grow(() => this.node.append(node));
    const settle = (state, ...content) =>
      this.#grow(() => {
        setBadge(badge, state);
        outcome.replaceChildren(...content);
      });
    return {
      showResult: (result) => settle(result?.isError ? "failed" : "answered", resultView(result)),
      showFailure: (cause) => settle("failed", element("p.error", cause)),
      isAllowed: async (parsed, signal) => {
        setText(args, pretty(parsed)); // exactly what would be sent
        const isAllowed = !signal.aborted && (await this.#ask(node, settle, signal));
        if (node.contains(document.activeElement)) this.home.focus({ preventScroll: true });
        settle(isAllowed ? "running" : "declined");
        return isAllowed;
      },
    };
  }

  #ask(card, settle, signal) {
    return new Promise((resolve) => {
      signal.addEventListener("abort", () => resolve(false));
      const [allow, decline] = [
        action("Allow", () => resolve(true), "button.primary"),
        action("Decline", () => resolve(false)),
      ];
      settle("waiting", element("div.row", allow, decline));
      // The card and not Allow, or a space that the user is typing would run the tool.
      if (document.activeElement === this.home && !this.home.value) card.focus({ preventScroll: true });
      this.node.scrollTop = this.node.scrollHeight;
    });
  }

  /** Follows the end, unless the user has scrolled back. */
  #grow(change) {
    const { node } = this;
    const wasAtEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 24;
    change();
    if (wasAtEnd) node.scrollTop = node.scrollHeight;
  }
}
