// The page that compares jobs: one metric's curves, above a table of every run or instance.

import { taskPage } from "./api.js";
import { drawCharts, seriesColour } from "./charts.js";
import { choose, chosen } from "./choices.js";
import { badge, element, fill, link, part, showText } from "./dom.js";
import { count, duration, number } from "./format.js";
import { AXES } from "./metrics.js";
import { drawTable } from "./table.js";
import { moment } from "./time.js";

// A label names at most this many of the arguments that differ. The table has them all.
const ARGUMENTS_IN_LABEL = 2;
// If one curve reaches this many times as high as another, the scale starts as a log scale.
const DWARFED = 1000;
let chart;

const isNumber = (value) => typeof value === "number";

export function drawComparison(view, over) {
  const hidden = new Set(chosen().hide?.split(","));
  const rows = view.rows.map((row, index) => {
    const id = over === "runs" ? row.run_id : String(row.map_index);
    return { ...row, id, colour: seriesColour(index), isHidden: hidden.has(id) };
  });
  const curves = rows.filter(({ curve }) => curve);
  part("compared").replaceChildren(...heading(view, over));
  drawCurves(curves, view, over, hidden);
  const listed = rows.map((row) => ({ ...row, curve: null, line: curves.indexOf(row) }));
  drawTable(part("finals"), columns(view, over), listed, { decorate, noteOf });
  const others = view.other_arguments;
  showText(part("left-out"), others ? `The jobs also differ in ${count(others, "other value")}.` : "");
}

function heading({ rows, has_more }, over) {
  const which = has_more ? { instances: "The first ", runs: "The latest " }[over] : "";
  const tallies = {
    failed: rows.filter(({ state }) => state === "failed"),
    retried: rows.filter(({ failed_tries }) => failed_tries),
    cached: rows.filter(({ origin }) => origin),
  };
  const parts = Object.entries(tallies).filter(([, some]) => some.length);
  const text = parts.map(([name, some]) => ` · ${some.length} ${name}`).join("");
  return [which + count(rows.length, over.slice(0, -1)), element("span", "muted", text)];
}

function drawCurves(curves, view, over, hidden) {
  const isLog = chosen().scale ? chosen().scale === "log" : needsLogScale(curves);
  part("chart-choices").hidden = view.metrics.length === 0;
  fill(part("metric"), view.metrics, (names) => names.map((name) => new Option(name, name)));
  part("metric").value = view.metric;
  part("log-scale").checked = isLog;
  const lines = curves.map((row) => ({
    name: label(row, view.arguments, over),
    xs: row.curve.steps,
    ys: row.curve.values,
    colour: row.colour,
    isHidden: row.isHidden,
  }));
  const onToggle = (index) => {
    if (!hidden.delete(curves[index].id)) hidden.add(curves[index].id);
    choose({ hide: [...hidden].join(",") });
  };
  const summary = lines.length > 1 && "Click a name to hide its line";
  const spec = { ...AXES, title: view.metric, summary, lines, restarts: [], height: 200 };
  [chart] = drawCharts(part("curves"), lines.length ? [{ ...spec, isLog, onToggle }] : []);
}

function needsLogScale(curves) {
  const shown = curves.filter(({ isHidden }) => !isHidden).map(({ curve }) => curve.values.filter(isNumber));
  const peaks = shown.filter((values) => values.length).map((values) => Math.max(...values));
  return shown.flat().every((value) => value > 0) && Math.max(...peaks) > DWARFED * Math.min(...peaks);
}

// It starts with the run's id or the index, so no two are alike.
function label(row, names, over) {
  if (over === "runs") return row.run_id;
  const values = names.map((name, index) => `${shortName(name, names)}=${row.arguments[index] ?? "–"}`);
  const short = values.filter((text) => text.length <= 40).slice(0, ARGUMENTS_IN_LABEL);
  return `#${row.map_index} ${short.join(", ")}`.trim();
}

// The shortest end of a path such as config.optimizer.rate that is no other name's end.
function shortName(name, names) {
  const ends = name.split(".").map((_, index, parts) => parts.slice(-index - 1).join("."));
  return ends.find((end) => names.filter((each) => `.${each}`.endsWith(`.${end}`)).length === 1) ?? name;
}

function key(row, text) {
  const isDrawn = row.line >= 0 && !row.isHidden;
  const node = Object.assign(link(text, taskPage(row)), { title: row.run_id });
  return element("span", `key ${isDrawn ? row.colour : "blank"}`, node);
}

const FIRST_COLUMNS = {
  runs: [
    { name: "Run", value: (row) => row.run_id, cell: (row) => key(row, row.run_id) },
    { name: "Run after", value: (row) => row.run_after, cell: (row) => moment(row.run_after) },
  ],
  instances: [
    { name: "#", value: (row) => row.map_index, cell: (row) => key(row, row.map_index < 0 ? "–" : row.id) },
  ],
};

function columns(view, over) {
  const asNumber = (text) => (text && !Number.isNaN(Number(text)) ? Number(text) : text);
  return [
    ...FIRST_COLUMNS[over],
    { name: "State", value: (row) => row.state, cell: badges },
    ...view.arguments.map((name, index) => ({
      name,
      id: `argument:${name}`,
      value: (row) => asNumber(row.arguments[index]),
      cell: (row) => argument(row.arguments[index]),
    })),
    ...view.metrics.map((name) => ({
      name,
      id: `metric:${name}`,
      isAmount: true,
      value: (row) => (isNumber(row.finals[name]) ? row.finals[name] : null),
      cell: (row) => number(row.finals[name]),
    })),
    {
      name: "Time",
      isAmount: true,
      value: (row) => row.seconds,
      cell: (row) => (row.seconds === null ? "–" : duration(row.seconds)),
    },
  ];
}

// A task that a person has marked as successful may have a job that was not.
function badges({ state, job_state, origin }) {
  const isOverruled = state === "success" && job_state && job_state !== state;
  return element("span", "badges", badge(state), isOverruled && badge(job_state), origin && badge("cached"));
}

// The middle of a long value is cut out, as paths differ at their end.
function argument(text) {
  if (text === null) return "–";
  if (text.length <= 48) return element("code", "", text);
  return Object.assign(element("code", "", `${text.slice(0, 20)}…${text.slice(-27)}`), { title: text });
}

function noteOf(row) {
  const line = (text, ...start) => Object.assign(element("p", "", ...start, text), { title: text });
  const notes = [
    row.note && line(row.note),
    row.origin && element("p", "", "Reused the result of ", originLink(row)),
  ];
  if (row.failed_tries) {
    const { count: failures, number: last, error } = row.failed_tries;
    const start = failures > 1 ? `${failures} earlier tries failed. ` : "";
    const lastTry = link(`Try ${last}`, `${taskPage(row)}#try=${last}`);
    notes.push(line(error ? ` failed: ${error}` : " failed.", start, lastTry));
  }
  return notes.filter(Boolean);
}

function originLink({ origin, dag_id, task_id }) {
  if (!origin.dag_id) return "a script, or of a DAG that you may not read.";
  const isOwnTask = origin.dag_id === dag_id && origin.task_id === task_id;
  const index = origin.map_index < 0 ? "" : `#${origin.map_index}`;
  const task = [!isOwnTask && `${origin.dag_id}.${origin.task_id}`, index].filter(Boolean).join(" ");
  return link(`${task && `${task} in `}the run ${origin.run_id}`, taskPage(origin));
}

function decorate(node, row) {
  node.classList.toggle("current", row.is_current);
  node.addEventListener("pointerenter", () => row.line >= 0 && !row.isHidden && chart?.focus(row.line));
  node.addEventListener("pointerleave", () => chart?.focus(null));
}

part("metric").addEventListener("change", ({ target }) => choose({ metric: target.value, scale: null }));
part("log-scale").addEventListener("change", ({ target }) => choose({ scale: target.checked ? "log" : "linear" }));
