// The page of all jobs. It asks for all that the person may see, and filters that here.

import { choose, chosen, onChoice } from "./choices.js";
import { button, element, fill, part, showText } from "./dom.js";
import { STATES, drawJobs, groupOf } from "./live-jobs.js";
import { drawSpending } from "./spending.js";
import { followTheme } from "./theme.js";
import { onZoneChange, zone } from "./time.js";

// Milliseconds between requests, and the same while the server is still reading.
const PAUSE = 5000;
const SHORT_PAUSE = 1500;
const PERIODS = new Map([["1", "Today"], ["7", "7 days"], ["30", "30 days"], ["90", "90 days"]]);
const DEFAULT_PERIOD = "7";

let view = null;
let wake = () => {};

const period = () => (PERIODS.has(chosen().days) ? chosen().days : DEFAULT_PERIOD);
const question = () => new URLSearchParams({ days: period(), zone: zone() }).toString();

function drawOptions(node, name, options, current) {
  fill(node, [options, current], () =>
    options.map(([value, label, className]) =>
      Object.assign(button(label, className, () => choose({ [name]: value })), { ariaPressed: value === current }),
    ),
  );
}

// Returns the values from which the person can choose.
function drawFilter(name, values) {
  const current = chosen()[name] ?? "";
  const options = [...new Set([...values, current].filter(Boolean))].sort();
  fill(part(name), [options, current], () =>
    ["", ...options].map((value) =>
      Object.assign(element("option", "", value || "All"), { value, selected: value === current }),
    ),
  );
  return options;
}

const named = (ids) => `the connection${ids.length > 1 ? "s" : ""} ${ids.join(", ")}`;

function draw() {
  const { dag, accelerator, state = "" } = chosen();
  const { pending, failed, is_loading } = view;
  const all = [...view.jobs, ...view.usage];
  drawFilter("dag", all.map((row) => row.dag_id));
  const accelerators = drawFilter("accelerator", all.map((row) => row.accelerator));
  const isChosen = (row) => (!dag || row.dag_id === dag) && (!accelerator || row.accelerator === accelerator);
  const isWhole = !is_loading && !pending.length && !failed.length;

  const reading = pending.length ? `Reading the jobs of ${named(pending)}, which may be missing or out of date…` : "";
  showText(part("notice"), is_loading ? "Loading…" : reading);
  const why = "cannot be read now, and are missing or out of date. The API server's log says why.";
  showText(part("problem"), failed.length ? `The jobs of ${named(failed)} ${why}` : "");
  document.querySelector("main").hidden = is_loading;

  const jobs = view.jobs.filter(isChosen);
  const inState = (name) => jobs.filter((job) => !name || groupOf(job) === name);
  const states = STATES.filter((name) => inState(name).length || name === state);
  const counts = states.map((name) => [name, `${inState(name).length} ${name}`, `key ${name}`]);
  drawOptions(part("states"), "state", counts.length ? [["", `All ${jobs.length}`], ...counts] : [], state);
  drawJobs(inState(state));
  part("no-jobs").hidden = jobs.length > 0 || !isWhole;

  const usage = view.usage.filter(isChosen);
  drawOptions(part("periods"), "days", [...PERIODS], period());
  part("period").textContent = view.days.length > 1 ? `The last ${view.days.length} days` : "Today";
  part("no-usage").hidden = usage.length > 0 || !isWhole;
  part("spending").hidden = !usage.length;
  drawSpending({ usage, accelerators, days: view.days, labels: view.parts });
}

// Returns the milliseconds until the next refresh.
async function refresh(asked) {
  const response = await fetch(`view?${asked}`);
  if (response.status === 401 || response.status === 403) {
    view = null;
    document.querySelector("main").hidden = part("filters").hidden = true;
    showText(part("notice"), "Your login has ended. Reload the page to log in again.");
    return PAUSE;
  }
  if (!response.ok) throw new Error(response.statusText);
  view = { ...(await response.json()), asked };
  part("filters").hidden = false;
  draw();
  return view.is_loading || view.pending.length ? SHORT_PAUSE : PAUSE;
}

function explain() {
  showText(part("notice"), "Airflow does not answer, so this may be out of date. Trying again…");
  return PAUSE;
}

async function keepFresh() {
  for (;;) {
    const asked = question();
    const pause = document.hidden ? SHORT_PAUSE : await refresh(asked).catch(explain);
    if (asked === question()) await new Promise((resolve) => setTimeout((wake = resolve), pause));
  }
}

function followChoice() {
  if (view) draw();
  if (view?.asked !== question()) wake();
}

for (const name of ["dag", "accelerator"]) {
  part(name).addEventListener("change", ({ target }) => choose({ [name]: target.value }));
}
onChoice(followChoice);
onZoneChange(followChoice);
followTheme();
keepFresh();
