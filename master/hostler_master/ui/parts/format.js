// Numbers and times as the page shows them.

const plain = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const count = (number) => plain.format(number);
export const roughly = (number) => short.format(number);
export const timeOfDay = (moment) => clock.format(new Date(moment));
export const dateAndTime = (moment) => calendar.format(new Date(moment));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const joined = (...facts) => facts.flat().filter(Boolean).join(" · ");
export const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);

/** Puts gpu-2 before gpu-10, and never calls two different names equal. */
const { compare } = new Intl.Collator("en", { numeric: true });
export const byName = (a, b) => compare(a, b) || (a > b) - (a < b);

/** In powers of 1,024, as in the config. */
export function bytes(size) {
  const units = ["B", "KB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  const amount = size / 1024 ** power;
  return `${Number(amount.toFixed(power > 2 || amount < 10 ? 1 : 0))} ${units[power]}`;
}

export function duration(milliseconds) {
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  const seconds = milliseconds / 1000;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds / 60)} min`;
}
