// Line charts. A chart is given as { title, lines, restarts, x, y, height }, where each line is
// { name, xs, ys, colour }, and x and y say how to write the values of the axes. It may also have
// isLog, and onToggle(index), with which a click in the legend asks to change a line's isHidden.

import { button, element } from "./dom.js";

const COLOURS = 10;
const chartsIn = new Map();

// A function, so that a chart takes the colours of the theme in force when it is drawn.
const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);

export const seriesColour = (index) => `series-${index % COLOURS}`;

// The round numbers 1, 2, 5, 10, 20 and so on, times a unit.
export const roundSteps = (unit, length = 48) =>
  Array.from({ length }, (_, n) => unit * [1, 2, 5][n % 3] * 10 ** Math.floor(n / 3));

// On a log scale, the values' exponents are drawn. These are the exponents of round values.
function logTicks(least, most) {
  const multiples = (step, from, to) => {
    const first = Math.ceil(from / step);
    return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, n) => (first + n) * step);
  };
  if (most - least >= 2.5) return multiples(Math.ceil((most - least) / 6), least, most);
  const [low, high] = [10 ** least, 10 ** most];
  const near = (value) => roundSteps(10 ** Math.floor(Math.log10(value)), 12);
  const fits = (step) => (high - low) / step <= 6;
  const values = most - least >= 1 ? near(low) : multiples(near((high - low) / 6).find(fits), low, high);
  return values.filter((value) => value >= low && value <= high).map(Math.log10);
}

// A chart is kept while it has the same lines, and so keeps its zoom.
export function drawCharts(parent, specs) {
  const keyOf = ({ title, lines, isLog }) =>
    JSON.stringify([title, isLog, lines.map(({ name, colour }) => [name, colour])]);
  const before = chartsIn.get(parent) ?? new Map();
  const charts = new Map();
  for (const spec of specs) {
    const chart = before.get(keyOf(spec)) ?? new Chart(parent, spec);
    charts.set(keyOf(spec), chart);
    chart.show(spec);
  }
  for (const [key, chart] of before) if (!charts.has(key)) chart.remove();
  const figures = [...charts.values()].map(({ figure }) => figure);
  if (figures.some((figure, index) => parent.children[index] !== figure)) parent.append(...figures);
  chartsIn.set(parent, charts);
  return [...charts.values()];
}

export function repaintCharts() {
  for (const charts of chartsIn.values()) {
    for (const chart of charts.values()) chart.plot.redraw(true, true);
  }
}

class Chart {
  constructor(parent, spec) {
    this.spec = spec;
    this.values = spec.lines.map(() => element("b"));
    this.position = element("span", "position muted");
    const keys = spec.lines.map(({ name, colour }, index) => {
      const className = `key ${colour}`;
      const toggle = () => this.spec.onToggle(index);
      const key = spec.onToggle ? button("", className, toggle) : element("span", className);
      if (spec.onToggle) key.title = "Hide or show this line";
      key.append(element("span", "name", name), this.values[index]);
      return key;
    });
    this.keys = keys;
    const title = spec.title && element("span", "title", spec.title);
    const area = element("div");
    const caption = title ? [title, this.position] : [...keys, this.position];
    this.legend = title && (keys.length > 1 || spec.onToggle) && element("p", "legend", ...keys);
    this.figure = element("figure", "", element("figcaption", "", ...caption), area, this.legend);
    parent.append(this.figure);
    this.plot = new uPlot(this.options(area.clientWidth), undefined, area);
    this.resizing = new ResizeObserver(() => {
      if (area.clientWidth) this.plot.setSize({ width: area.clientWidth, height: spec.height });
    });
    this.resizing.observe(area);
  }

  show(spec) {
    this.spec = spec;
    const [xs] = this.plot.data;
    const { min, max } = this.plot.scales.x;
    const isZoomed = xs?.length > 1 && (min > xs[0] || max < xs.at(-1));
    const height = (value, isHidden) => {
      if (isHidden || typeof value !== "number") return null;
      if (!spec.isLog) return value;
      return value > 0 ? Math.log10(value) : null;
    };
    const drawn = spec.lines.map(({ xs, ys, isHidden }) => [xs, ys.map((y) => height(y, isHidden))]);
    this.plot.setData(uPlot.join(drawn), !isZoomed);
    if (isZoomed) this.plot.setScale("x", { min, max });
    if (spec.onToggle) spec.lines.forEach((line, n) => (this.keys[n].ariaPressed = !line.isHidden));
    this.caption();
  }

  // Fades all lines but one. With null, shows them all again.
  focus(index) {
    this.plot.setSeries(index === null ? null : index + 1, { focus: true });
  }

  remove() {
    this.resizing.disconnect();
    this.plot.destroy();
    this.figure.remove();
  }

  // The values at the pointer, or else the latest.
  caption() {
    const { lines, x, y, summary } = this.spec;
    const [xs = []] = this.plot?.data ?? [];
    const pointed = xs[this.plot?.cursor.idx];
    const at = pointed ?? xs.at(-1);
    if (at === undefined) return;
    lines.forEach((line, index) => {
      const place = line.xs.findLastIndex((each, n) => each <= at && line.ys[n] !== null);
      this.values[index].textContent = place < 0 ? "–" : y.value(line.ys[place]);
    });
    const isAlone = this.spec.title && !this.legend;
    const here = isAlone ? `${this.values[0].textContent} at ${x.value(at)}` : x.value(at);
    this.position.textContent = pointed === undefined && summary ? summary : here;
  }

  markRestarts({ ctx, bbox }) {
    const scale = devicePixelRatio;
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = colour("preempted")();
    ctx.lineWidth = scale;
    ctx.setLineDash([4 * scale, 3 * scale]);
    ctx.font = `${10 * scale}px sans-serif`;
    ctx.textAlign = "center";
    ctx.textBaseline = "bottom";
    let labelledAt = -Infinity;
    for (const restart of this.spec.restarts) {
      const x = this.plot.valToPos(restart, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
      if (x - labelledAt > 40 * scale) ctx.fillText("restart", (labelledAt = x), bbox.top);
    }
    ctx.restore();
  }

  range(least, most) {
    if (this.spec.y.range) return this.spec.y.range(most ?? 0);
    if (least === null) return [null, null];
    if (this.spec.isLog) {
      const margin = (most - least) / 20 || 0.1;
      return [least - margin, most + margin];
    }
    // A flat line, or one point, gets an axis around its value.
    const margin = (most - least) / 10 || Math.abs(most) / 10 || 1;
    return [least >= 0 && most > 0 ? Math.max(0, least - margin) : least - margin, most + margin];
  }

  options(width) {
    const { lines, x, y, height, isLog } = this.spec;
    const axis = {
      stroke: colour("muted"),
      font: "11px sans-serif",
      grid: { stroke: colour("grid"), width: 1 },
      ticks: { show: false },
    };
    const labelWidth = (_, labels) => 22 + 6.2 * Math.max(4, ...(labels ?? []).map((l) => l.length));
    return {
      width,
      height,
      padding: [14, 22, 0, 0],
      legend: { show: false },
      cursor: { y: false },
      focus: { alpha: 0.15 },
      scales: {
        x: { time: false, range: (_, from, to) => (from < to ? [from, to] : [from - 1, to + 1]) },
        y: { range: (_, least, most) => this.range(least, most) },
      },
      axes: [
        { ...axis, size: 24, space: 64, incrs: x.steps, values: (_, all) => x.ticks(all) },
        {
          ...axis,
          ...(y.steps && { incrs: y.steps }),
          size: labelWidth,
          space: 24,
          values: (_, all) => y.ticks(all),
          ...(isLog && {
            splits: (_, axis, least, most) => logTicks(least, most),
            values: (_, all) => y.ticks(all.map((exponent) => 10 ** exponent)),
          }),
        },
      ],
      series: [
        {},
        ...lines.map((line, index) => ({
          stroke: colour(line.colour),
          width: 1.75,
          points: {
            show: () => this.spec.lines[index].xs.length < (this.spec.title ? 3 : 30),
            fill: colour(line.colour),
            size: 5,
          },
        })),
      ],
      hooks: { setCursor: [() => this.caption()], draw: [(plot) => this.markRestarts(plot)] },
    };
  }
}
