// The people who have signed on, for an admin.

import { change } from "../api.js";
import { changing } from "../parts/changing.js";
import { cell, element, setBadge, setText } from "../parts/dom.js";
import { count, dateAndTime, joined } from "../parts/format.js";
import { listing } from "../parts/listing.js";

export function peopleList() {
  return listing({
    title: "People",
    route: "people",
    columns: {
      Person: "",
      State: "state",
      "Tokens today": "number wide",
      "Last used": "date",
      Confirmed: "date",
      Actions: "actions",
    },
    keyOf: (person) => person.name,
    textOf: (person) => [person.name, person.email, person.state, ...person.groups].join(" "),
    makeRow: personRow,
    whenEmpty: "Nobody has signed in yet.",
  });
}

function personRow({ name }, readSoon) {
  const [details, badge] = [element("p.quiet"), element("span")];
  const tokens = cell("Tokens today", "td.number");
  const [used, confirmed] = [cell("Last used", "td.date"), cell("Confirmed", "td.date")];
  const route = `people/${encodeURIComponent(name)}`;
  const question =
    `Remove ${name}? Their sessions, keys and MCP clients stop working, their secrets are deleted, ` +
    "and they cannot sign in until an admin readmits them.";
  const remove = changing("Remove", name, () => change("DELETE", route), readSoon, question);
  const readmit = changing("Readmit", name, () => change("POST", `${route}/readmit`), readSoon);
  const [who, state] = [element("td.name", element("strong", name), details), element("td.state", badge)];
  return {
    cells: [who, state, tokens, used, confirmed, element("td.actions", remove, readmit)],
    update(person) {
      setText(details, joined(person.email, person.groups.join(", ")));
      setBadge(badge, person.state);
      setText(tokens, count(person.tokens_today));
      setText(used, person.last_used_at ? dateAndTime(person.last_used_at) : "never");
      setText(confirmed, person.confirmed_at ? dateAndTime(person.confirmed_at) : "never");
      remove.hidden = person.state === "removed";
      readmit.hidden = !remove.hidden;
    },
  };
}
