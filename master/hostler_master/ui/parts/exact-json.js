// JSON that keeps every digit. A number that JavaScript would change stays as it was written.

export const isSupported = Boolean(JSON.rawJSON);

/** JSON.stringify writes the result back unchanged. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && String(value) !== context.source
      ? JSON.rawJSON(context.source)
      : value,
  );
}

export function isObject(value) {
  return value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON?.(value);
}

export const pretty = (value) => JSON.stringify(value, null, 2);
