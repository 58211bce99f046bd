// Each function turns a part of the job into the nodes of one section.

import { badge, element, fact } from "./dom.js";
import { count, duration, number } from "./format.js";
import { inZone, moment } from "./time.js";

const total = (amounts) => amounts.reduce((sum, amount) => sum + amount, 0);
const lengthOf = ({ spans }) => total(spans.map(({ seconds }) => seconds));

export function headline({ id, state, reason, place, is_cached, cache_note, rehearsal, task_note }) {
  const where = reason || (!is_cached && !rehearsal && place && `On ${place}`);
  const badges = [badge(state), is_cached && badge("cached"), rehearsal && badge("rehearsal")];
  return [
    element("h1", "", ...badges, element("code", "", id)),
    where && element("p", reason ? "reason" : "muted", where),
    task_note && element("p", "reason", task_note),
    rehearsal && element("p", "muted", rehearsal),
    cache_note && element("p", "muted", `Cache ${is_cached ? "hit" : "miss"}; ${inZone(cache_note)}`),
  ];
}

export function facts(job) {
  const hosts = count(job.hosts, job.shards ? "worker" : "host");
  const hardware = job.accelerator + (job.hosts > 1 ? `, ${hosts}` : "");
  return [
    fact(job.rehearsal ? "Rehearsed" : "Accelerator", hardware),
    fact("Time", duration(total(Object.values(job.seconds)))),
    fact("Chip-hours", job.chips ? number(Number(job.chip_hours.toFixed(3))) : "none"),
    job.cost && fact("Estimated cost", job.cost),
    fact("Attempts", String(job.attempts.at(-1).number)),
  ].filter(Boolean);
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

export function shards(progress) {
  if (!progress) return [];
  const { total: all, done, reused, failed, workers, rate, seconds_left } = progress;
  const parts = Object.entries({ computed: done - reused, reused, failed, left: all - done - failed });
  const key = ([name, amount]) =>
    element("li", `key ${name}`, name, element("b", "", Math.max(0, amount).toLocaleString("en")));
  const share = ([name, amount]) => {
    const node = element("span", name);
    node.style.flexGrow = amount;
    return node;
  };
  const pace = rate >= 1 ? `${rate.toFixed(1)} a second` : `${Math.round(rate * 3600)} an hour`;
  const status = [
    `${done.toLocaleString("en")} of ${all.toLocaleString("en")} done`,
    seconds_left && `${pace} on ${count(workers, "worker")}`,
    seconds_left && `about ${duration(seconds_left)} left`,
  ];
  const summary = element("span", "amount", status.filter(Boolean).join(" · "));
  return [
    element("div", "titled", element("h2", "", "Shards"), summary),
    element("div", "bar", ...parts.filter(([, amount]) => amount > 0).map(share)),
    element("ul", "", ...parts.map(key)),
  ];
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
      element("div", "course", bar, note && element("p", "muted", note)),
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
  node.title = `${stage}: ${duration(seconds)}, from ${moment(began_at)}`;
  return node;
}

export function account({ title, parts }) {
  const whole = total(parts.map(({ seconds }) => seconds));
  if (!whole) return [];
  const amount = (seconds) => `${duration(seconds)} · ${Math.round((100 * seconds) / whole)}%`;
  const key = ({ name, label, seconds }) =>
    element("li", `key ${name}`, label, element("b", "", amount(seconds)));
  const share = ({ name, label, seconds }) => {
    const node = element("span", name);
    node.style.flexGrow = Math.round(seconds * 1000) + 1;
    node.title = `${label}: ${amount(seconds)}`;
    return node;
  };
  return [
    element("div", "titled", element("h2", "", title), element("span", "amount", duration(whole))),
    element("div", "bar", ...parts.filter(({ seconds }) => seconds > 0).map(share)),
    element("ul", "", ...parts.map(key)),
  ];
}
