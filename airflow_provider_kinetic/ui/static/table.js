// A table that is sorted by a click on a heading. A column is { name, value, cell, isAmount }, with
// an id if its name may not be unique. The order is kept in the address, as `sort=id` or `sort=-id`.

import { choose, chosen } from "./choices.js";
import { button, element, fill } from "./dom.js";

const idOf = (column) => column.id ?? column.name;

// A row that lacks the value comes last, whichever way the table is sorted.
function sorted(rows, column, direction) {
  return rows.toSorted((one, other) => {
    const [a, b] = [column.value(one) ?? null, column.value(other) ?? null];
    if (a === null || b === null) return (a === null) - (b === null);
    const areNumbers = typeof a === "number" && typeof b === "number";
    return direction * (areNumbers ? a - b : String(a).localeCompare(b, "en", { numeric: true }));
  });
}

// `choice` names the order in the address, `decorate(node, row)` adds to a row's element, and
// `noteOf(row)` gives the nodes to show below it.
export function drawTable(table, columns, rows, options = {}) {
  const { choice = "sort", decorate, noteOf } = options;
  const order = chosen()[choice] ?? "";
  const direction = order.startsWith("-") ? -1 : 1;
  const sortedBy = columns.find((column) => idOf(column) === order.replace(/^-/, ""));
  const heading = (column, index) => {
    const sort = () => {
      choose({ [choice]: (column === sortedBy && direction > 0 ? "-" : "") + idOf(column) });
      drawTable(table, columns, rows, options);
      table.querySelectorAll("th button")[index].focus();
    };
    const node = element("th", column.isAmount && "amount", button(column.name, "", sort));
    if (column === sortedBy) node.ariaSort = direction > 0 ? "ascending" : "descending";
    return node;
  };
  const tableRows = (row) => {
    const cells = columns.map((column) => element("td", column.isAmount && "amount", column.cell(row)));
    const nodes = [element("tr", "", ...cells)];
    const notes = noteOf?.(row) ?? [];
    if (notes.length) {
      const cell = Object.assign(element("td", "", ...notes), { colSpan: columns.length });
      nodes.push(element("tr", "note", cell));
    }
    nodes.forEach((node) => decorate?.(node, row));
    return nodes;
  };
  fill(table, [rows, columns.map(idOf), order], () => [
    element("thead", "", element("tr", "", ...columns.map(heading))),
    element("tbody", "", ...(sortedBy ? sorted(rows, sortedBy, direction) : rows).flatMap(tableRows)),
  ]);
}
