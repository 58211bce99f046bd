// Requests to the tab's routes, all about the task instance that the page's address names.

// Airflow 3.1 does not escape the plus sign in a run's id.
const task = new URLSearchParams(location.search.replaceAll("+", "%2B"));
// Airflow leaves the placeholder in for a task that is not mapped.
if (!/^\d+$/.test(task.get("map_index"))) task.delete("map_index");

export const isMapped = task.has("map_index");

export class Refused extends Error {}

export function address(route, parameters) {
  const query = new URLSearchParams(task);
  for (const [name, value] of Object.entries(parameters)) {
    if (value !== null && value !== undefined) query.set(name, value);
  }
  return new URL(`${route}?${query}`, location.href).href;
}

async function request(route, parameters, options) {
  const response = await fetch(address(route, parameters), options);
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  const why = typeof detail === "string" ? detail : `Airflow answered ${response.status}.`;
  throw [401, 403].includes(response.status) ? new Refused(why) : new Error(why);
}

export const get = (route, parameters) => request(route, parameters);

// The header shows the server that the request is not from another site's page.
export const post = (route, parameters) =>
  request(route, parameters, { method: "POST", headers: { "X-Requested-With": "Kinetic" } });

// The address of a task instance's tab in Airflow's own UI, by default of the same task.
export function taskPage({ dag_id, task_id = task.get("task_id"), run_id, map_index }) {
  const [, base, ownDag] = location.pathname.match(/^(.*)\/kinetic\/dags\/([^/]+)\/$/);
  const [dag, run, id] = [dag_id ?? ownDag, run_id, task_id].map(encodeURIComponent);
  const mapped = map_index < 0 ? "" : `/mapped/${Number(map_index)}`;
  return `${base}/dags/${dag}/runs/${run}/tasks/${id}${mapped}/plugin/kinetic`;
}
