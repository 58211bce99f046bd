// The charts of what a job's hosts used, and the links to its experiment trackers.

import { drawCharts, roundSteps, seriesColour } from "./charts.js";
import { fill, link, part, showText } from "./dom.js";
import { binarySize, duration } from "./format.js";

const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const TIME = {
  steps: [
    ...[1, 2, 5, 10, 15, 30].flatMap((n) => [n, n * MINUTE]),
    ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
    ...roundSteps(DAY, 9),
  ].sort((a, b) => a - b),
  value: duration,
  ticks(all) {
    const step = all[1] - all[0];
    const units = [[DAY, "d"], [HOUR, "h"], [MINUTE, "min"]];
    const [unit, name] = units.find(([length]) => step >= length) ?? [1, "s"];
    return all.map((seconds) => `${seconds / unit} ${name}`);
  },
};

const percent = (value) => `${Math.round(value)}%`;
const cores = (value) => `${value.toFixed(1)} cores`;

function sizeAxis({ limit }) {
  return {
    steps: Array.from({ length: 40 }, (_, n) => 2 ** (n + 10)),
    value: binarySize,
    ticks: (all) => all.map((bytes) => (bytes ? binarySize(bytes).replace(".0 ", " ") : "0")),
    // The top of the chart is the limit, unless that would leave the line flat on the floor.
    range: (most) => [0, limit && most > limit / 20 ? Math.max(limit, most) : most * 1.5 || 1],
  };
}

function describe(chart, device) {
  const { measure, peak, mean, limit } = chart;
  if (measure === "utilisation") {
    const y = { value: percent, ticks: (all) => all.map(percent), range: () => [0, 100] };
    return { title: `${device} utilisation`, summary: `mean ${percent(mean)}`, y };
  }
  if (measure === "cpu") {
    const range = (most) => [0, Math.max(1, most * 1.1)];
    const y = { value: cores, ticks: (all) => all.map(String), range };
    return { title: "CPU", summary: `mean ${mean.toFixed(1)}, peak ${cores(peak)}`, y };
  }
  const titles = { "device-memory": `${device} memory`, memory: "Memory", disk: "Disk" };
  const summary = `peak ${binarySize(peak)}${limit ? ` of ${binarySize(limit)}` : ""}`;
  return { title: titles[measure], summary, y: sizeAxis(chart) };
}

export function drawResources({ device, charts, idle_note, links }) {
  part("resources").hidden = charts.length === 0;
  showText(part("idle"), idle_note);
  const specs = charts.map((chart) => ({
    ...describe(chart, device),
    x: TIME,
    lines: Object.entries(chart.lines).map(([name, ys], index) => ({
      name,
      xs: chart.seconds,
      ys,
      colour: seriesColour(index),
    })),
    restarts: chart.restarts,
    height: 120,
  }));
  drawCharts(part("usage"), specs);
  fill(part("links"), links, (all) => all.map(trackerLink));
}

function trackerLink([href, tracker]) {
  const run = href.split("/").at(-1).slice(0, 8);
  const node = link(`${tracker} run ${run} ↗`, href, { target: "_blank", rel: "noreferrer" });
  node.title = href;
  return node;
}
