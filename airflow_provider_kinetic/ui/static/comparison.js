// The page that compares jobs: one metric's curves, beside a table of all final metrics.

import { taskPage } from "./api.js";
import { drawCharts, seriesColour } from "./charts.js";
import { badge, button, element, fill, link, part } from "./dom.js";
import { count, duration, number } from "./format.js";
import { AXES } from "./metrics.js";
import { moment } from "./time.js";

// A label names at most this many of the arguments that differ. The table has them all.
const ARGUMENTS_IN_LABEL = 3;
const order = { column: null, direction: 1 };
let chart;

// Returns what the page has to say about jobs that it cannot show.
export function drawComparison(view, over) {
  const rows = view.rows.map((row, index) => ({ ...row, colour: seriesColour(index) }));
  const curves = rows.filter(({ curve }) => curve);
  const which = view.has_more ? { instances: "The first ", runs: "The latest " }[over] : "";
  part("compared").textContent = which + count(rows.length, over.slice(0, -1));
  part("metric").parentNode.hidden = view.metrics.length === 0;
  fill(part("metric"), view.metrics, (names) => names.map((name) => new Option(name, name)));
  part("metric").value = view.metric;
  const lines = curves.map((row) => ({
    name: label(row, view.arguments, over),
    xs: row.curve.steps,
    ys: row.curve.values,
    colour: row.colour,
  }));
  const spec = { ...AXES, title: view.metric, lines, restarts: [], height: 280 };
  [chart] = drawCharts(part("curves"), lines.length ? [spec] : []);
  const listed = rows.map((row) => ({ ...row, curve: null, line: curves.indexOf(row) }));
  drawTable(listed, view, over);
  if (view.missing) return `${count(view.missing, "job")} cannot be shown. ${view.problem}`;
  return rows.length ? null : "There are no jobs to compare yet.";
}

function label(row, names, over) {
  const values = names.map((name, index) => `${name}=${row.arguments[index] ?? "–"}`);
  const short = values.filter((text) => text.length <= 40).slice(0, ARGUMENTS_IN_LABEL);
  if (over === "runs") return [moment(row.began_at), ...short].join(", ");
  return short.join(", ") || `#${row.map_index}`;
}

function columns(view, over) {
  const asNumber = (text) => (text && !Number.isNaN(Number(text)) ? Number(text) : text);
  const first =
    over === "runs"
      ? { name: "Run", value: (row) => row.began_at, text: (row) => moment(row.began_at) }
      : { name: "#", value: (row) => row.map_index, text: (row) => String(row.map_index) };
  const isNumber = (value) => typeof value === "number";
  return [
    { ...first, cell: (row) => element("span", `key ${row.colour}`, pageLink(row, first.text(row))) },
    ...view.arguments.map((name, index) => ({
      name,
      value: (row) => asNumber(row.arguments[index]),
      cell: (row) => element("code", "", row.arguments[index] ?? "–"),
    })),
    ...view.metrics.map((name) => ({
      name,
      isAmount: true,
      value: (row) => (isNumber(row.finals[name]) ? row.finals[name] : null),
      cell: (row) => number(row.finals[name]),
    })),
    { name: "Time", isAmount: true, value: (row) => row.seconds, cell: (row) => duration(row.seconds) },
    { name: "State", value: (row) => row.state, cell: (row) => badge(row.state) },
  ];
}

function pageLink(row, text) {
  return Object.assign(link(text, taskPage(row)), { title: row.run_id });
}

// A row that lacks the value comes last, whichever way the table is sorted.
function sorted(rows, column) {
  if (!column) return rows;
  return rows.toSorted((one, other) => {
    const [a, b] = [column.value(one), column.value(other)];
    if (a === null || b === null) return (a === null) - (b === null);
    const areNumbers = typeof a === "number" && typeof b === "number";
    return order.direction * (areNumbers ? a - b : String(a).localeCompare(b, "en", { numeric: true }));
  });
}

function drawTable(rows, view, over) {
  const all = columns(view, over);
  const heading = (column, index) => {
    const sort = () => {
      order.direction = order.column === index ? -order.direction : 1;
      order.column = index;
      drawTable(rows, view, over);
      part("finals").querySelectorAll("th button")[index].focus();
    };
    const node = element("th", column.isAmount && "amount", button(column.name, "", sort));
    if (order.column === index) node.ariaSort = order.direction > 0 ? "ascending" : "descending";
    return node;
  };
  const tableRow = (row) => {
    const cells = all.map((column) => element("td", column.isAmount && "amount", column.cell(row)));
    const node = element("tr", row.is_current && "current", ...cells);
    node.addEventListener("pointerenter", () => row.line >= 0 && chart?.focus(row.line));
    node.addEventListener("pointerleave", () => chart?.focus(null));
    return node;
  };
  fill(part("finals"), [rows, all.map(({ name }) => name), order], () => [
    element("thead", "", element("tr", "", ...all.map(heading))),
    element("tbody", "", ...sorted(rows, all[order.column]).map(tableRow)),
  ]);
}
