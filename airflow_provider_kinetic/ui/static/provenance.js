// What made the job: its code, arguments, inputs and environment.

import { get, taskPage } from "./api.js";
import { element, fill, link, part } from "./dom.js";
import { inZone } from "./time.js";

// A longer list starts folded.
const MOST_OPEN = 12;

function group([title, rows]) {
  const list = element("dl", "");
  for (const [name, text] of rows) {
    list.append(element("dt", "", name), element("dd", "", title === "Job" ? inZone(text) : text));
  }
  if (rows.length <= MOST_OPEN) return element("div", "", element("h3", "", title), list);
  const summary = element("summary", "", element("h3", "", title), ` ${rows.length}`);
  return element("details", "", summary, list);
}

function changedLine(line) {
  return element("span", { "+": "added", "-": "removed" }[line[0]] ?? "", `${line}\n`);
}

function difference({ section, name, a, b, details }) {
  const values = [element("del", "", a ?? "(none)"), " → ", element("ins", "", b ?? "(none)")];
  const lines = details.length > 0 && element("pre", "");
  for (const line of details) lines.append(changedLine(line));
  return [element("dt", "", `${section}: ${name}`), element("dd", "", ...values, lines)];
}

function differences({ run_id, map_index, notes, rows }) {
  const said = notes.map((note) => element("p", "muted", note));
  if (!run_id) return said;
  const run = link(run_id, taskPage({ run_id, map_index }));
  const opening = rows.length ? "Changes since " : "Nothing that was recorded differs from ";
  return [element("p", "", opening, run), element("dl", "", ...rows.flatMap(difference)), ...said];
}

// It is read only on request, as it takes both jobs' code from the store.
function comparison(try_number) {
  const found = element("div", "differences");
  const title = element("h3", "", "What differs from the previous run");
  const node = element("details", "", element("summary", "", title), found);
  node.addEventListener("toggle", async () => {
    if (!node.open) return;
    found.replaceChildren(element("p", "muted", "Comparing…"));
    const answer = await get("differences", { try_number }).catch((e) => ({ notes: [e.message] }));
    found.replaceChildren(...differences(answer));
  });
  return node;
}

function section({ uri, notes, sections, try_number }) {
  if (!notes.length && !sections.length) return [];
  return [
    element("div", "titled", element("h2", "", "Provenance"), element("code", "muted", uri)),
    ...notes.map((note) => element("p", "muted", note)),
    element("div", "groups", sections.length > 0 && comparison(try_number), ...sections.map(group)),
  ];
}

export const drawProvenance = (provenance) => fill(part("provenance"), provenance, section);
