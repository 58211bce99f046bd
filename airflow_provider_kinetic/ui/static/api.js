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

// The address of another instance of the same task, in Airflow's own UI.
export function taskPage({ run_id, map_index }) {
  const [, base, dag] = location.pathname.match(/^(.*)\/kinetic\/dags\/([^/]+)\/$/);
  const [run, id] = [run_id, task.get("task_id")].map(encodeURIComponent);
  const mapped = map_index < 0 ? "" : `/mapped/${map_index}`;
  return `${base}/dags/${dag}/runs/${run}/tasks/${id}${mapped}/plugin/kinetic`;
}
