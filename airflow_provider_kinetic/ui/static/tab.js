// Chooses the page and the try to show, and keeps them up to date.

import { Refused, get, isMapped } from "./api.js";
import { choose, chosen, onChoice } from "./choices.js";
import { drawComparison } from "./comparison.js";
import { button, fill, part, showText } from "./dom.js";
import { refreshFiles } from "./files.js";
import { refreshLog } from "./log.js";
import { drawMetrics } from "./metrics.js";
import { drawProgress } from "./progress.js";
import { drawProvenance } from "./provenance.js";
import { drawResources } from "./resources.js";
import * as sections from "./sections.js";
import { followTheme } from "./theme.js";
import { onZoneChange } from "./time.js";

// Milliseconds between requests. A task that has ended may still be cleared or marked.
const LIVE = 2000;
const ENDED = 4000;
// For resources and comparisons, which take many reads of the store.
const SLOW_LIVE = 10000;
const SLOW_ENDED = 60000;
const PAGES = { job: "This job", ...(isMapped && { instances: "All instances" }), runs: "Recent runs" };
const NO_RESOURCES = { charts: [], links: [] };
const NO_PROVENANCE = { notes: [], sections: [] };

let wake = () => {};
// Draws the comparison again, for a choice that needs no request.
let redraw = () => {};
let resources = { job: null, state: null, readAt: 0 };
let provenance = { job: null, stage: null };

// What to ask the server for. With no try, the page follows the latest.
function request() {
  const { view, try: number, metric } = chosen();
  const page = Object.hasOwn(PAGES, view) ? view : "job";
  return { page, try_number: /^\d+$/.test(number) ? number : null, metric };
}

function option(label, className, isChosen, changes) {
  const node = button(label, className, () => choose(changes));
  node.ariaPressed = isChosen;
  return node;
}

function showPage(page) {
  part("job").hidden = part("tries").hidden = page !== "job";
  part("comparison").hidden = page === "job";
  fill(part("pages"), page, () =>
    Object.entries(PAGES).map(([name, label]) => option(label, "", name === page, { view: name })),
  );
}

function drawTries({ tries = [], try_number }) {
  const isTheOnlyOne = tries.length === 1 && try_number === tries[0].number && !request().try_number;
  fill(part("tries"), [tries, try_number, isTheOnlyOne], () =>
    (isTheOnlyOne ? [] : tries).map(({ number, state }) =>
      option(`Try ${number}`, `key ${state}`, number === try_number, { try: number }),
    ),
  );
}

function drawJob(view) {
  const { job, notice } = view;
  const error = job?.error ?? view.error;
  redraw = () => {};
  showPage("job");
  document.querySelector("nav").hidden = !view.can_compare;
  drawTries(view);
  showText(part("notice"), notice);
  part("error").hidden = !error;
  if (error) fill(part("error"), error, sections.error);
  document.querySelector("header").hidden = part("details").hidden = !job;
  if (!job) return drawProgress({});
  // What changes at each refresh is kept apart, so that the rest is not drawn again.
  const { account, attempts, metrics, seconds, chip_hours, cost, shards, ...steady } = job;
  fill(part("headline"), steady, sections.headline);
  part("facts").replaceChildren(...sections.facts(job));
  drawMetrics(metrics);
  fill(part("stages"), seconds, sections.stages);
  fill(part("shards"), shards, sections.shards);
  fill(part("attempts"), attempts, sections.attempts);
  fill(part("account"), account, sections.account);
}

async function refreshResources({ job, try_number, is_live }) {
  const shown = `${job.id} ${try_number}`;
  const isFresh = !is_live || Date.now() - resources.readAt < SLOW_LIVE;
  if (shown === resources.job && job.state === resources.state && isFresh) return;
  const draw = (found) => {
    drawResources(found);
    drawProgress(found, try_number);
  };
  if (shown !== resources.job) draw(NO_RESOURCES);
  draw(await get("resources", { try_number }));
  resources = { job: shown, state: job.state, readAt: Date.now() };
}

// A job records its packages and inputs as it starts, and its provenance outlasts its records.
async function refreshProvenance({ job, try_number }) {
  const shown = `${job?.id} ${try_number}`;
  const stage = JSON.stringify([job?.state, job?.attempts.map(({ spans }) => spans.length)]);
  if (shown === provenance.job && stage === provenance.stage) return;
  if (shown !== provenance.job) drawProvenance(NO_PROVENANCE);
  provenance = { job: shown, stage: null };
  // If the store is away, the view says so, and the next refresh asks again.
  const found = try_number ? await get("provenance", { try_number }).catch(() => null) : null;
  if (!found) return;
  drawProvenance({ ...found, try_number });
  provenance.stage = stage;
}

// Returns the milliseconds until the next refresh.
async function refresh({ page, try_number, metric }) {
  if (page === "job") {
    const view = await get("view", { try_number });
    drawJob(view);
    const ofJob = view.job ? [refreshResources, refreshFiles, refreshLog] : [];
    await Promise.all([...ofJob, refreshProvenance].map((each) => each(view)));
    return view.is_live ? LIVE : ENDED;
  }
  const view = await get("comparison", { over: page, metric });
  document.querySelector("nav").hidden = false;
  showPage(page);
  showText(part("notice"), null);
  redraw = () => drawComparison(view, page);
  redraw();
  return view.is_live ? SLOW_LIVE : SLOW_ENDED;
}

function explain(error) {
  if (error instanceof Refused) {
    drawJob({ notice: "You may no longer see this task. Reload the page to log in again." });
    refreshProvenance({});
    return SLOW_ENDED;
  }
  showText(part("notice"), "Airflow does not answer, so this may be out of date. Trying again…");
  return ENDED;
}

let asked;
const isOutdated = () => asked !== JSON.stringify(request());

async function keepFresh() {
  for (;;) {
    asked = JSON.stringify(request());
    const pause = document.hidden ? LIVE : await refresh(request()).catch(explain);
    if (!isOutdated()) await new Promise((resolve) => setTimeout((wake = resolve), pause));
  }
}

onChoice(() => (isOutdated() ? wake() : redraw()));
onZoneChange(() => {
  provenance.stage = null;
  wake();
});
followTheme();
keepFresh();
