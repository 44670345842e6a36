// Usage over time, and by key and model.

import { get } from "../api.js";
import { button, selectAmong } from "../parts/controls.js";
import { cell, element, elementWith, setText, table } from "../parts/dom.js";
import { count, dateAndTime, joined, roughly } from "../parts/format.js";
import { keyedList, pager } from "../parts/list.js";
import { repeat } from "../parts/repeat.js";

const POLL_SECONDS = 10;
const ROWS_ON_A_PAGE = 25;
const HOUR = 3600_000;
const DAY = 24 * HOUR;
const utcDay = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeZone: "UTC" });

const HOURLY = { by: "hour", step: HOUR, name: dateAndTime };
const DAILY = { by: "day", step: DAY, name: (moment) => `${utcDay.format(moment)} (UTC)` };
const RANGES = {
  "Last 24 hours": { ...HOURLY, bars: 24 },
  "Last 7 days": { ...DAILY, bars: 7 },
  "Last 30 days": { ...DAILY, bars: 30 },
  "Last 90 days": { ...DAILY, bars: 90 },
};
const MEASURES = {
  Requests: (row) => row.requests,
  Tokens: (row) => row.prompt_tokens + row.completion_tokens,
  "Tool calls": (row) => row.tool_calls,
};
const COUNTS = {
  Requests: "requests",
  "Prompt tokens": "prompt_tokens",
  "Completion tokens": "completion_tokens",
  "Tool calls": "tool_calls",
};

export function usagePanel(rights) {
  let onlyKey = "";
  let totals = [];
  let asked = 0;
  let readSoon = () => {};
  const [heading, empty, fault] = [element("h2.grow"), element("p.empty"), element("p.error")];
  const [range, measure] = [selectAmong(RANGES, "Period"), selectAmong(MEASURES, "Measure")];
  const chart = usageChart();
  const numbers = Object.fromEntries(Object.keys(COUNTS).map((label) => [label, "number wide"]));
  const rows = table("Usage", { Model: "", Key: "key", ...numbers });
  const showRows = keyedList(
    rows,
    (row) => JSON.stringify([row.key, row.model]),
    (row) => usageRow(row, rights, narrow),
  );
  const pages = pager(ROWS_ON_A_PAGE, () => showRows(pages.slice(totals)));
  const widen = button("Show all keys", () => {
    narrow("");
    range.focus();
  });

  function narrow(key) {
    onlyKey = key;
    widen.hidden = !key;
    setText(heading, rights.watches ? `Usage${key && ` of ${key}`}` : "Your usage");
    askAgain();
  }

  function askAgain() {
    asked += 1;
    readSoon();
  }

  async function read() {
    const [turn, period] = [asked, RANGES[range.value]];
    const first = (Math.floor(Date.now() / period.step) - period.bars + 1) * period.step;
    // Half an hour into the first bar, as `since` reaches back to the start of its hour by the master's clock.
    const query = { since: `${Math.round((Date.now() - first - HOUR / 2) / 1000)}s`, key: onlyKey };
    try {
      const series = await get("usage", { ...query, by: period.by });
      const byKey = await get("usage", { ...query, by: "key,model" });
      if (turn !== asked) return;
      totals = byKey.data;
      chart.update(series.data, period, first, measure.value);
      rows.hidden = chart.node.hidden = !totals.length;
      setText(
        empty,
        totals.length ? "" : "Nothing was used in this period. Send a request from the playground.",
      );
      setText(fault, "");
      showRows(pages.slice(totals));
    } catch (error) {
      setText(fault, error.message);
    }
  }

  range.onchange = measure.onchange = askAgain;
  rows.hidden = chart.node.hidden = true;
  narrow("");
  const toolbar = element("div.row.toolbar", heading, widen, measure, range);
  return {
    node: element("div.part", toolbar, fault, chart.node, pages.node, rows, empty),
    show: (signal) => (readSoon = repeat(signal, POLL_SECONDS, read)),
  };
}

function usageChart() {
  const [summary, from, to] = [element("figcaption.quiet"), element("span.grow"), element("span")];
  const columns = elementWith("div.columns", { role: "list" });
  const showColumns = keyedList(
    columns,
    (bar) => bar.start,
    () => {
      const node = elementWith("span", { role: "listitem" });
      const update = ({ label, share }) => {
        node.title = node.ariaLabel = label;
        node.style.setProperty("--height", `${share * 100}%`);
      };
      return { node, update };
    },
  );
  return {
    node: element("figure.card", summary, columns, element("div.row.quiet", from, to)),
    update(rows, period, first, measure) {
      const byStart = new Map(rows.map((row) => [Date.parse(row[period.by]), MEASURES[measure](row)]));
      const starts = Array.from({ length: period.bars }, (_, index) => first + index * period.step);
      const values = starts.map((start) => byStart.get(start) ?? 0);
      const [peak, total] = [Math.max(...values), values.reduce((a, b) => a + b)];
      const unit = measure.toLowerCase();
      showColumns(
        starts.map((start, index) => ({
          start,
          label: `${period.name(start)}: ${count(values[index])} ${unit}`,
          share: peak && values[index] / peak,
        })),
      );
      setText(summary, joined(`${count(total)} ${unit}`, `at most ${roughly(peak)} in one ${period.by}`));
      setText(from, period.name(first));
      setText(to, "now");
    },
  };
}

function usageRow({ key, model }, rights, narrow) {
  const counts = Object.entries(COUNTS).map(([label, field]) => ({
    field,
    node: cell(label, "td.number.wide"),
  }));
  const [keyCell, onlyThis] = [cell("Key", "td.key"), button(key, () => narrow(key), "button.link")];
  onlyThis.ariaLabel = `Usage of ${key} alone`;
  keyCell.append(rights.watches ? onlyThis : key);
  return {
    node: element(
      "tbody",
      element(
        "tr",
        element("td.name", model),
        keyCell,
        counts.map(({ node }) => node),
      ),
    ),
    update(row) {
      for (const { field, node } of counts) setText(node, count(row[field]));
    },
  };
}
