import { drawCharts, repaintCharts } from "./charts.js";
import { fill } from "./dom.js";
import * as sections from "./sections.js";

const LIVE_MILLISECONDS = 2000;
// A task that has ended may be cleared.
const ENDED_MILLISECONDS = 15000;
const part = (id) => document.getElementById(id);

function followTheme() {
  const host = parent === window ? null : parent.document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const isDark = host ? host.classList.contains("dark") : system.matches;
    document.documentElement.className = isDark ? "dark" : "";
    repaintCharts();
  };
  if (host) document.body.style.fontFamily = parent.getComputedStyle(host).fontFamily;
  if (host) new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  system.addEventListener("change", apply);
  apply();
}

function notify(text) {
  part("notice").textContent = text ?? "";
  part("notice").hidden = !text;
}

function draw({ job, notice }) {
  notify(notice);
  part("job").hidden = !job;
  if (!job) return;
  const { id, state, reason, place, is_cached, cache_note } = job;
  fill(part("headline"), { id, state, reason, place, is_cached, cache_note }, sections.headline);
  part("facts").replaceChildren(...sections.facts(job));
  part("error").hidden = !job.error;
  if (job.error) fill(part("error"), job.error, sections.error);
  part("no-metrics").hidden = job.metrics.length > 0;
  drawCharts(part("charts"), job.metrics);
  fill(part("stages"), job.seconds, sections.stages);
  fill(part("attempts"), job.attempts, sections.attempts);
  const outputs = { uri: job.output_uri, files: job.outputs, hasMore: job.has_more_outputs };
  fill(part("outputs"), outputs, sections.outputs);
}

// Returns whether the task may still change.
async function refresh(query) {
  const response = await fetch(`view?${query}`).catch(() => null);
  if (response?.ok) {
    const view = await response.json();
    draw(view);
    return view.is_live;
  }
  if (response?.status === 401 || response?.status === 403) {
    draw({ notice: "You may no longer see this task. Reload the page to log in again." });
    return false;
  }
  notify("Airflow does not answer, so this may be out of date. Trying again…");
  return true;
}

async function keepFresh() {
  // Airflow 3.1 does not escape the plus sign in a run's id.
  const query = new URLSearchParams(location.search.replaceAll("+", "%2B"));
  // Airflow leaves the placeholder in for a task that is not mapped.
  if (!/^\d+$/.test(query.get("map_index"))) query.delete("map_index");
  for (;;) {
    const isLive = document.hidden || (await refresh(query).catch(() => true));
    await new Promise((wake) => setTimeout(wake, isLive ? LIVE_MILLISECONDS : ENDED_MILLISECONDS));
  }
}

followTheme();
keepFresh();
