// The page's table of the jobs that are running or waiting.

import { badge, element, link, part } from "./dom.js";
import { money } from "./format.js";
import { drawTable } from "./table.js";
import { moment } from "./time.js";

// What needs a person comes first.
export const STATES = ["stalled", "idle", "waiting", "running"];
const GROUPS = { preempted: "waiting", moved: "waiting", finishing: "running" };
const STAGES = {
  image: "Pulling its image",
  install: "Installing packages",
  data: "Fetching code and inputs",
  upload: "Saving its outputs",
};

export const groupOf = ({ state }) => GROUPS[state] ?? state;

const rank = (job) => STATES.indexOf(groupOf(job));
const titled = (node, title) => Object.assign(node, { title });
const taskName = ({ task_id, map_index }) => (map_index < 0 ? task_id : `${task_id} [${map_index}]`);
const detail = (job) => job.reason || STAGES[job.stage] || (job.attempt > 1 ? `Attempt ${job.attempt}` : "");

// In whole minutes, as a job reports no more often.
function minutesSince(seconds) {
  return seconds ? Math.max(0, Math.floor((Date.now() / 1000 - seconds) / 60)) : null;
}

function length(minutes) {
  if (minutes < 60) return `${minutes || "<1"} min`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function taskLink(job) {
  const [dag, run, task] = [job.dag_id, job.run_id, job.task_id].map(encodeURIComponent);
  const mapped = job.map_index < 0 ? "" : `/mapped/${job.map_index}`;
  const href = new URL(`../../dags/${dag}/runs/${run}/tasks/${task}${mapped}/plugin/kinetic`, location.href);
  const name = element("span", "task", element("span", "muted", `${job.dag_id} / `), link(taskName(job), href));
  return titled(name, `${job.dag_id} / ${taskName(job)}\nRun ${job.run_id}`);
}

function meter({ utilisation, state }) {
  if (utilisation === null) return "–";
  const filled = element("span");
  filled.style.width = `${utilisation}%`;
  const percent = element("span", "percent", `${Math.round(utilisation)}%`);
  return element("span", "", element("span", `meter ${state}`, filled), percent);
}

const COLUMNS = [
  { name: "State", value: rank, cell: (job) => badge(job.state) },
  { name: "Task", value: (job) => `${job.dag_id} ${taskName(job)}`, cell: taskLink },
  {
    name: "Accelerator",
    value: (job) => job.accelerator,
    cell: (job) => job.accelerator + (job.is_local ? " (local)" : ""),
  },
  { name: "Detail", value: (job) => detail(job) || null, cell: (job) => element("span", "reason", detail(job)) },
  {
    name: "Age",
    isAmount: true,
    value: (job) => -job.submitted_at,
    cell: (job) => titled(element("span", "", length(job.age)), `Submitted at ${moment(job.submitted_at)}`),
  },
  { name: "Utilisation", isAmount: true, value: (job) => job.utilisation, cell: meter },
  {
    name: "Last progress",
    isAmount: true,
    value: (job) => job.progress_at && -job.progress_at,
    cell: ({ silence, progress_at }) =>
      progress_at ? titled(element("span", "", `${length(silence)} ago`), moment(progress_at)) : "–",
  },
  {
    name: "Cost so far",
    isAmount: true,
    value: (job) => job.cost,
    cell: ({ cost, currency }) => (cost === null ? "–" : money(cost, currency)),
  },
];

export function drawJobs(jobs) {
  const rows = jobs
    .map((job) => ({ ...job, age: minutesSince(job.submitted_at), silence: minutesSince(job.progress_at) }))
    .sort((a, b) => rank(a) - rank(b) || a.submitted_at - b.submitted_at);
  part("jobs").hidden = !rows.length;
  drawTable(part("jobs"), COLUMNS, rows);
}
