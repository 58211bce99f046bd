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

export async function get(route, parameters) {
  const response = await fetch(address(route, parameters));
  if (response.status === 401 || response.status === 403) throw new Refused();
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

// The address of a task instance's tab in Airflow's own UI, by default of the same task.
export function taskPage({ dag_id, task_id = task.get("task_id"), run_id, map_index }) {
  const [, base, ownDag] = location.pathname.match(/^(.*)\/kinetic\/dags\/([^/]+)\/$/);
  const [dag, run, id] = [dag_id ?? ownDag, run_id, task_id].map(encodeURIComponent);
  const mapped = map_index < 0 ? "" : `/mapped/${Number(map_index)}`;
  return `${base}/dags/${dag}/runs/${run}/tasks/${id}${mapped}/plugin/kinetic`;
}
