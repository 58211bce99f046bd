// Each function turns a part of the job into the nodes of one section.

import { element } from "./dom.js";
import { count, duration, number, size } from "./format.js";

const total = (amounts) => amounts.reduce((sum, amount) => sum + amount, 0);
const lengthOf = ({ spans }) => total(spans.map(({ seconds }) => seconds));
const badge = (state) => element("span", `badge ${state}`, state);

export function headline({ id, state, reason, place, is_cached, cache_note }) {
  const where = reason || (!is_cached && place && `On ${place}`);
  return [
    element("h1", "", badge(state), is_cached && badge("cached"), element("code", "", id)),
    where && element("p", reason ? "reason" : "muted", where),
    cache_note && element("p", "muted", `Cache ${is_cached ? "hit" : "miss"}; ${cache_note}`),
  ];
}

export function facts(job) {
  const fact = (term, value) => element("div", "", element("dt", "", term), element("dd", "", value));
  return [
    fact("Accelerator", job.accelerator + (job.hosts > 1 ? `, ${job.hosts} hosts` : "")),
    fact("Time", duration(total(Object.values(job.seconds)))),
    fact("Chip-hours", job.chips ? number(Number(job.chip_hours.toFixed(3))) : "none"),
    fact("Attempts", String(job.attempts.at(-1).number)),
  ];
}

export function error({ message, traceback }) {
  const details = element("details", "", element("summary", "", "Traceback"));
  details.append(element("pre", "", traceback));
  return [element("p", "", message), traceback && details];
}

export function stages(seconds) {
  return Object.entries(seconds).map(([stage, amount]) =>
    element("li", `key ${stage}`, stage, element("b", "", duration(amount))),
  );
}

export function attempts(all) {
  const longest = Math.max(...all.map(lengthOf), 0.001);
  return all.map((attempt) => {
    const bar = element("div", "bar", ...attempt.spans.map(segment));
    const note = [attempt.hardware, attempt.reason].filter(Boolean).join(": ");
    bar.style.width = `${(100 * lengthOf(attempt)) / longest}%`;
    return element(
      "div",
      "attempt",
      element("span", "", `Attempt ${attempt.number}`, tryLabel(attempt)),
      badge(attempt.state),
      element("div", "", bar, note && element("p", "muted", note)),
      element("span", "amount", duration(lengthOf(attempt))),
    );
  });
}

function tryLabel({ try_number }) {
  return try_number > 0 && element("span", "muted", ` · try ${try_number}`);
}

function segment({ stage, began_at, seconds }) {
  const node = element("span", stage);
  node.style.flexGrow = Math.round(seconds * 1000) + 1;
  node.title = `${stage}: ${duration(seconds)}, from ${new Date(began_at * 1000).toLocaleString()}`;
  return node;
}

export function outputs({ uri, files, hasMore }) {
  const title = element("div", "titled", element("h2", "", "Outputs"), element("code", "muted", uri));
  if (!files?.length) {
    const why = files ? "None." : "They are listed when the job ends, if Airflow may read them.";
    return [title, element("p", "muted", why)];
  }
  const row = (name, bytes) =>
    element("tr", "", element("td", "", name), element("td", "amount", size(bytes)));
  const sum = row(
    (hasMore ? "The first " : "") + count(files.length, "file"),
    total(files.map(([, bytes]) => bytes)),
  );
  const body = element("tbody", "", ...files.map(([name, bytes]) => row(element("code", "", name), bytes)));
  return [title, element("table", "", body, files.length > 1 && element("tfoot", "muted", sum))];
}
