// Four small charts of the last minutes.

import { element, setText } from "../parts/dom.js";
import { count, duration, roughly, sum } from "../parts/format.js";

const INTERVAL_SECONDS = 5; // these two are as in status/traffic.py
const MAX_INTERVALS = 120;
const MIN_INTERVALS = 12;
const SVG = "http://www.w3.org/2000/svg";

// `value` is given some intervals and the seconds that they cover. Null leaves a gap.
const perMinute = (field) => (rows, seconds) => (sum(rows, field) * 60) / seconds;
const rounded = (number) => count(Math.round(number));
const CHARTS = [
  { title: "Requests a minute", value: perMinute("requests"), format: rounded },
  { title: "Tokens a second", value: (rows, seconds) => sum(rows, "tokens") / seconds, format: roughly },
  {
    title: "Time to first token",
    value: (rows) =>
      sum(rows, "streams") ? (sum(rows, "first_token_seconds") * 1000) / sum(rows, "streams") : null,
    format: duration,
  },
  { title: "Errors a minute", value: perMinute("errors"), format: rounded, isBad: true },
];

export function trafficCharts() {
  const charts = CHARTS.map(chart);
  return {
    node: element(
      "div.charts",
      charts.map(({ node }) => node),
    ),
    update(rows, now) {
      const byStart = Map.groupBy(rows, (row) => row.start);
      const current = now - (now % INTERVAL_SECONDS);
      const known = (current - Math.min(current, ...byStart.keys())) / INTERVAL_SECONDS;
      const length = Math.min(Math.max(known, MIN_INTERVALS), MAX_INTERVALS - 1);
      // The current interval is left out of the lines, as it would always look like a drop.
      const points = Array.from(
        { length },
        (_, n) => byStart.get(current - (length - n) * INTERVAL_SECONDS) ?? [],
      );
      const minuteStart = current - 60 + INTERVAL_SECONDS;
      const lastMinute = rows.filter((row) => row.start >= minuteStart);
      for (const each of charts) each.update(points, lastMinute);
    },
  };
}

function chart({ title, value, format, isBad }) {
  const [figure, scale] = [element("strong"), element("span.quiet")];
  const [svg, area, line] = ["svg", "path", "path"].map((tag) => document.createElementNS(SVG, tag));
  svg.setAttribute("viewBox", "0 0 100 100");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.ariaHidden = "true";
  area.classList.add("area");
  svg.append(area, line);
  const node = element("figure.card.chart", element("figcaption.quiet", title), figure, svg, scale);
  return {
    node,
    update(points, lastMinute) {
      const values = points.map((rows) => value(rows, INTERVAL_SECONDS));
      const [peak, latest] = [Math.max(0, ...values), value(lastMinute, 60)];
      const runs = runsOf(values, peak);
      const path = (run) => `M${run[0]} ${run.map((point) => `L${point}`).join(" ")}`;
      line.setAttribute("d", runs.map(path).join(" "));
      area.setAttribute("d", runs.map((run) => `${path(run)} V100 H${run[0][0]} Z`).join(" "));
      setText(figure, latest === null ? "–" : format(latest));
      setText(
        scale,
        `${Math.round((points.length * INTERVAL_SECONDS) / 60)} min${peak ? `, peak ${format(peak)}` : ""}`,
      );
      node.classList.toggle("bad", Boolean(isBad && peak));
    },
  };
}

/** The coordinates of each stretch that has no gap. */
function runsOf(values, peak) {
  const runs = [[]];
  for (const [index, value] of values.entries()) {
    const x = (index * 100) / (values.length - 1);
    if (value === null) runs.push([]);
    else runs.at(-1).push([x.toFixed(2), (100 - (peak && (value * 100) / peak)).toFixed(2)]);
  }
  return runs.filter((run) => run.length);
}
