// A tool's result, as the user sees it and as a model is told it. A server may send any shape at all.

import { button } from "../parts/controls.js";
import { element, elementWith, setText } from "../parts/dom.js";
import { isObject, pretty } from "../parts/exact-json.js";
import { bytes, count, joined } from "../parts/format.js";

const SHOWN_CHARACTERS = 50_000; // laying out megabytes would freeze the page for seconds
const PICTURE = /^image\/(png|jpeg|gif|webp)$/;

const partsOf = (result) => (Array.isArray(result?.content) ? result.content : []);
const isText = (value) => typeof value === "string";
const hasStructure = (result) => result?.structuredContent !== undefined && result.structuredContent !== null;

export function resultView(result) {
  const parts = partsOf(result).map(partView);
  if (hasStructure(result))
    parts.push(titled("Structured content", textBlock(pretty(result.structuredContent))));
  if (!parts.length) parts.push(titled("No content", textBlock(pretty(result))));
  return element(
    "div.stack.result",
    result?.isError && element("p.error", "The tool reports an error:"),
    parts,
  );
}

/** Without the bytes of pictures and files, which would fill a model's context. */
export function resultText(result) {
  const texts = partsOf(result).map((part) => {
    if (part?.type === "text" && isText(part.text)) return part.text;
    return JSON.stringify(part, (key, value) => (["data", "blob"].includes(key) ? undefined : value));
  });
  return texts.join("\n") || JSON.stringify(hasStructure(result) ? result.structuredContent : "");
}

function partView(part) {
  if (part?.type === "text" && isText(part.text)) return textBlock(part.text);
  if (["image", "audio"].includes(part?.type) && isText(part.data)) return fileView(part.data, part.mimeType);
  if (part?.type === "resource" && isObject(part.resource)) {
    const { uri, mimeType, text, blob } = part.resource;
    const title = joined(["Resource", uri, mimeType].filter(isText));
    if (isText(text)) return titled(title, textBlock(text));
    if (isText(blob)) return titled(title, fileView(blob, mimeType));
  }
  if (part?.type === "resource_link" && isText(part.uri)) {
    const { uri, name, title, description, mimeType } = part;
    // Any other scheme could run a script, or start a program.
    const link =
      /^https?:\/\//i.test(uri) && elementWith("a", { href: uri, target: "_blank", rel: "noreferrer" }, uri);
    return titled(
      joined(["Link", title ?? name, description, mimeType].filter(isText)),
      link || element("code", uri),
    );
  }
  return textBlock(pretty(part));
}

const titled = (title, body) => element("div.stack", element("p.quiet", title), body);

function fileView(base64, mimeType) {
  const type = isText(mimeType) ? mimeType : "a file";
  if (PICTURE.test(type)) return elementWith("img", { src: `data:${type};base64,${base64}`, alt: type });
  const href = `data:application/octet-stream;base64,${base64}`;
  const size = (base64.replace(/=+$/, "").length * 3) >> 2;
  return elementWith("a", { href, download: "result" }, `Save ${type}, ${bytes(size)}`);
}

function textBlock(text) {
  const block = elementWith("pre", { tabIndex: 0 }, text.slice(0, SHOWN_CHARACTERS));
  if (text.length <= SHOWN_CHARACTERS) return block;
  const more = button(`Show all ${count(text.length)} characters`, () => {
    setText(block, text);
    block.focus();
    more.remove();
  });
  return element("div.stack", block, more);
}
