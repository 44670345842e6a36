// The chat's controls, and the key that it uses.

import { keyIn } from "../api.js";
import { action, button, checkbox, field, form, input, setEnabled } from "../parts/controls.js";
import { element, elementWith, setText } from "../parts/dom.js";
import { rightsOf } from "../rights.js";
import { runTurn } from "./tool-loop.js";
import { whyNoTools } from "./tools.js";
import { Transcript } from "./transcript.js";

export function chatPanel(rights) {
  let model = { name: "" };
  let messages = [];
  let running = null; // the AbortController of the turn
  let chatKey; // for a page whose own key cannot chat; it is kept in memory alone
  const message = elementWith("textarea", { ariaLabel: "Message", placeholder: "Say something", rows: 2 });
  const transcript = new Transcript(message);
  const [hint, keyNote] = [element("p.quiet"), element("p.quiet")];
  const tools = checkbox("Use tools", { checked: true });
  const sendButton = action("Send", () => void send(), "button.primary");
  const stopButton = button("Stop", () => running?.abort());
  const newChat = button("New chat", () => {
    running?.abort();
    messages = [];
    transcript.clear();
    draw();
  });
  const askingForKey = chatKeyForm(rights, (key, name) => {
    chatKey = key;
    askingForKey.hidden = true;
    setText(keyNote, `Chatting with the key “${name}”.`);
    message.focus();
    draw();
  });
  askingForKey.hidden = rights.chats;

  function draw() {
    const canChat = model.chats || model.isMissing;
    const obstacle = whyNoTools(rights, model);
    const ready = obstacle
      ? `Send a message to begin. ${obstacle}`
      : "Send a message to begin. You are asked before any tool runs.";
    if (!canChat) setText(hint, "This model only has tools. Choose another to chat.");
    else setText(hint, messages.length ? "" : ready);
    tools.box.disabled = Boolean(obstacle);
    tools.node.hidden = Boolean(obstacle);
    setEnabled(sendButton, canChat && !running && askingForKey.hidden);
    setEnabled(stopButton, running);
  }

  async function send() {
    if (sendButton.ariaDisabled || !message.value.trim()) return;
    const [conversation, question] = [messages, message.value];
    running = new AbortController();
    const turn = {
      model: model.name,
      key: chatKey,
      usesTools: tools.box.checked && !tools.box.disabled,
      signal: running.signal,
    };
    const asked = conversation.push({ role: "user", content: question });
    transcript.addQuestion(question);
    message.value = "";
    draw();
    try {
      await runTurn(conversation, turn, transcript);
    } catch (error) {
      if (conversation === messages)
        recover(error, turn.signal.aborted, asked === messages.length && question);
    }
    if (conversation !== messages) transcript.clear(); // of what the turn added after New chat
    running = null;
    draw();
  }

  /** A question with no answer goes back in the box, as many templates refuse two questions in a row. */
  function recover(error, wasStopped, unanswered) {
    if (wasStopped) transcript.addNote("Stopped.", "p.quiet");
    else transcript.addNote(error.message, "p.error");
    if (unanswered) {
      messages.pop();
      message.value ||= unanswered;
    }
    if (error.status === 401 && chatKey) {
      askingForKey.hidden = false;
      setText(keyNote, "");
    }
  }

  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) send();
  };
  const controls = element("div.row", sendButton, stopButton, tools.node, element("span.grow"), newChat);
  const parts = [element("h2", "Chat"), askingForKey, keyNote, hint, transcript.node, message, controls];
  return {
    node: elementWith("div.card", { role: "group", ariaLabel: "Chat" }, parts),
    setModel(latest) {
      if (latest.name !== model.name) running?.abort(); // or Allow would run a tool on the earlier model
      model = latest;
      draw();
    },
  };
}

function chatKeyForm(rights, onAccepted) {
  const box = input({ type: "password", required: true });
  const submit = element("button", "Use this key");
  const has = rights.name ? `The key “${rights.name}” lacks it. ` : "";
  const hint = `Chat needs a key with the right “inference”. ${has}Paste a named key that has it, or one of auth.inference_keys.`;
  async function accept() {
    const key = keyIn(box.value);
    const { chats, name } = await rightsOf(key);
    if (!chats) throw new Error(`The key “${name}” lacks the right “inference”.`);
    box.value = "";
    onAccepted(key, name);
  }
  const row = element("div.row.ends", element("div.grow", field("Key for chat", box)), submit);
  return form("form.stack", submit, accept, element("p.caution", hint), row);
}
