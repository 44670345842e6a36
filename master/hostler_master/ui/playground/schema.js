// Reads a tool's input schema. Real ones have nulls, booleans and wrong types anywhere.

import { isObject } from "../parts/exact-json.js";
import { joined } from "../parts/format.js";

const BLANKS = new Map(
  Object.entries({ string: "", integer: 0, number: 0, boolean: false, array: [], object: {} }),
);
const MAX_CHOICES = 12;

const objectIn = (value) => (isObject(value) ? value : {});
const listIn = (value) => (Array.isArray(value) ? value : []);

/** Each has `name`, `isRequired`, a `blank` value to start from, and a `hint`. */
export function parametersOf(inputSchema) {
  const properties = new Map(Object.entries(objectIn(objectIn(inputSchema).properties)));
  const required = new Set(listIn(objectIn(inputSchema).required).filter((name) => typeof name === "string"));
  return [...new Set([...properties.keys(), ...required])].map((name) => {
    const schema = objectIn(properties.get(name));
    const variants = [schema, ...listIn(schema.anyOf), ...listIn(schema.oneOf)].map(objectIn);
    const types = variants.flatMap((each) => each.type).filter((type) => typeof type === "string");
    const choices = variants.flatMap((each) => listIn(each.enum));
    const listed = choices.slice(0, MAX_CHOICES).map((choice) => JSON.stringify(choice));
    const hint = joined(
      required.has(name) ? "required" : "optional",
      choices.length ? listed.join(" | ") + (choices.length > MAX_CHOICES ? " | …" : "") : types.join(" or "),
      schema.default !== undefined && `default ${JSON.stringify(schema.default)}`,
      typeof schema.description === "string" && schema.description,
    );
    const blank = schema.default ?? choices[0] ?? BLANKS.get(types.find((type) => BLANKS.has(type))) ?? null;
    return { name, isRequired: required.has(name), blank, hint };
  });
}
