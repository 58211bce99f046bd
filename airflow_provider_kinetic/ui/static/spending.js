// A period's cost and chip-hours: by day, by what the time went to, by DAG and by accelerator.

import { seriesColour } from "./charts.js";
import { element, fill, part, showText } from "./dom.js";
import { money, ticks } from "./format.js";
import { account } from "./sections.js";
import { drawTable } from "./table.js";

const MOST_DATES = 8;

const sum = (rows, value) => rows.reduce((total, row) => total + (value(row) ?? 0), 0);
const distinct = (rows, name) => [...new Set(rows.map((row) => row[name]))].sort();
const hours = (value) => value.toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 });
const shortDate = (day) => new Date(day).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });

// The lowest round number from `most` up, whose half is round too.
function topOfScale(most) {
  const unit = 10 ** Math.floor(Math.log10(most || 1));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * unit >= most);
}

// A column for each day, with a block for each accelerator.
function chart({ title, rows, value, write }, days, colourOf) {
  const names = distinct(rows, "accelerator");
  const ofDay = days.map((_, day) => rows.filter((row) => row.day === day));
  const top = topOfScale(Math.max(...ofDay.map((own) => sum(own, value))));
  const columns = ofDay.map((own, day) => {
    const amounts = names.map((name) => [name, sum(own.filter((row) => row.accelerator === name), value)]);
    const used = amounts.filter(([, amount]) => amount);
    const blocks = used.map(([name, amount]) => {
      const block = element("span", colourOf(name));
      block.style.height = `${(100 * amount) / top}%`;
      return block;
    });
    const lines = [[days[day], sum(own, value)], ...used].map(([name, amount]) => `${name}: ${write(amount)}`);
    return Object.assign(element("div", "column", ...blocks), { title: lines.join("\n"), role: "img" });
  });
  const every = Math.ceil(days.length / MOST_DATES);
  const dates = days.map((day, index) => element("span", "", (days.length - 1 - index) % every ? "" : shortDate(day)));
  const scale = ticks([0, top / 2, top]).map((label) => element("span", "", label));
  return element(
    "figure",
    "",
    element("figcaption", "", element("span", "title", title), element("b", "position", write(sum(rows, value)))),
    element(
      "div",
      "plot",
      element("div", "scale", ...scale.reverse()),
      element("div", "columns", ...columns),
      element("div", "dates", ...dates),
    ),
    element("p", "legend", ...names.map((name) => element("span", `key ${colourOf(name)}`, name))),
  );
}

function drawTotals(table, heading, name, usage, costs, cell) {
  const rows = distinct(usage, name).map((label) => {
    const own = usage.filter((row) => row[name] === label);
    const paid = sum(own, (row) => row.hours);
    const priced = costs.map(({ rows }) => rows.filter((row) => row[name] === label));
    return {
      label,
      hours: paid,
      chip_hours: sum(own, (row) => row.chip_hours),
      useful: sum(own, (row) => row.parts.useful) / 3600 / paid,
      costs: priced.map((each) => (each.length ? sum(each, (row) => row.cost) : null)),
    };
  });
  rows.sort((a, b) => (b.costs[0] ?? 0) - (a.costs[0] ?? 0) || b.chip_hours - a.chip_hours);
  const amount = (name, value, write) => ({
    name,
    value,
    isAmount: true,
    cell: (row) => (value(row) === null ? "–" : write(value(row))),
  });
  const columns = [
    { name: heading, value: (row) => row.label, cell: (row) => cell(row.label) },
    amount("Hours", (row) => row.hours, hours),
    amount("Chip-hours", (row) => row.chip_hours, hours),
    amount("Useful", (row) => row.useful, (share) => `${Math.round(100 * share)}%`),
    ...costs.map(({ title, write }, index) => amount(title, (row) => row.costs[index], write)),
  ];
  drawTable(table, columns, rows, { choice: table.id });
}

export function drawSpending({ usage, accelerators, days, labels }) {
  const colourOf = (name) => seriesColour(accelerators.indexOf(name));
  const priced = usage.filter((row) => row.cost !== null);
  // Amounts in two currencies are never added.
  const currencies = distinct(priced, "currency");
  const costs = currencies.map((currency) => ({
    title: currencies.length > 1 ? `Cost in ${currency}` : "Cost",
    rows: priced.filter((row) => row.currency === currency),
    value: (row) => row.cost,
    write: (amount) => money(amount, currency),
  }));
  const chips = usage.filter((row) => row.chip_hours);
  const chipHours = { title: "Chip-hours", rows: chips, value: (row) => row.chip_hours, write: hours };
  fill(part("days"), [usage, accelerators, days], () =>
    [...costs, chipHours].map((measure) => measure.rows.length && chart(measure, days, colourOf)),
  );

  const unpriced = distinct(usage.filter((row) => row.cost === null), "accelerator").join(", ");
  const remedy = "Add a price per hour to the connection's prices.";
  showText(part("unpriced"), unpriced && `The cost leaves out ${unpriced}. ${remedy}`);

  const parts = Object.entries(labels)
    .map(([name, label]) => ({ name, label, seconds: sum(usage, (row) => row.parts[name]) }))
    .filter(({ seconds }) => seconds);
  fill(part("account"), { title: "Paid time", parts }, account);

  drawTotals(part("by-dag"), "DAG", "dag_id", usage, costs, String);
  const key = (name) => element("span", `key ${colourOf(name)}`, name);
  drawTotals(part("by-accelerator"), "Accelerator", "accelerator", usage, costs, key);
}
