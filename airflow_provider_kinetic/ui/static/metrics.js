// The charts of one job's metrics.

import { drawCharts, roundSteps, seriesColour } from "./charts.js";
import { fact, fill, part } from "./dom.js";
import { number, ticks } from "./format.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 8 });

export const AXES = {
  x: {
    steps: roundSteps(1),
    value: (step) => `step ${step.toLocaleString("en")}`,
    ticks: (steps) => steps.map((step) => (step < 0 ? "" : compact.format(step))),
  },
  y: { value: number, ticks },
};

export function drawMetrics(metrics) {
  part("no-metrics").hidden = metrics.length > 0;
  const groups = grouped(metrics);
  // A metric that was logged once, such as a test score, is a number and not a curve.
  const isCurve = (group) => group.some(({ steps }) => steps.length > 1);
  drawCharts(part("charts"), groups.filter(isCurve).map(chart));
  const single = groups.filter((group) => !isCurve(group)).flat();
  fill(part("values"), single, (all) => all.map(({ name, values }) => fact(name, number(values[0]))));
}

// val_loss shares the chart of loss.
function grouped(metrics) {
  const names = new Set(metrics.map(({ name }) => name));
  const groups = new Map();
  for (const metric of metrics) {
    const base = metric.name.replace(/(^|[^a-z])val_/i, "$1");
    const home = names.has(base) ? base : metric.name;
    const group = groups.get(home) ?? [];
    groups.set(home, home === metric.name ? [metric, ...group] : [...group, metric]);
  }
  return [...groups.values()];
}

function chart(group) {
  const lines = group.map(({ name, steps, values }, index) => ({
    name,
    xs: steps,
    ys: values,
    colour: seriesColour(index),
  }));
  return { ...AXES, lines, restarts: group[0].restarts, height: 150 };
}
