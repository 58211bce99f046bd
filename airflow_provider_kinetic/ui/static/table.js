// A table that is sorted by a click on a heading. A column is { name, value, cell, isAmount }, with
// an id if its name may not be unique. The order is kept in the address, as `sort=id` or `sort=-id`.

import { choose, chosen } from "./choices.js";
import { button, element, fill } from "./dom.js";
import { zone } from "./time.js";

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

// `choice` names the order in the address, and `decorate(node, row)` adds to a row's element.
export function drawTable(table, columns, rows, { choice = "sort", decorate } = {}) {
  const order = chosen()[choice] ?? "";
  const direction = order.startsWith("-") ? -1 : 1;
  const sortedBy = columns.find((column) => idOf(column) === order.replace(/^-/, ""));
  const heading = (column, index) => {
    const sort = () => {
      choose({ [choice]: (column === sortedBy && direction > 0 ? "-" : "") + idOf(column) });
      drawTable(table, columns, rows, { choice, decorate });
      table.querySelectorAll("th button")[index].focus();
    };
    const node = element("th", column.isAmount && "amount", button(column.name, "", sort));
    if (column === sortedBy) node.ariaSort = direction > 0 ? "ascending" : "descending";
    return node;
  };
  const tableRow = (row) => {
    const cells = columns.map((column) => element("td", column.isAmount && "amount", column.cell(row)));
    const node = element("tr", "", ...cells);
    decorate?.(node, row);
    return node;
  };
  fill(table, [rows, columns.map(idOf), order, zone()], () => [
    element("thead", "", element("tr", "", ...columns.map(heading))),
    element("tbody", "", ...(sortedBy ? sorted(rows, sortedBy, direction) : rows).map(tableRow)),
  ]);
}
