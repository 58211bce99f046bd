// The job's stored log, a page at a time. It is read only while its section is open.

import { address, get } from "./api.js";
import { button, element, fill, link, part } from "./dom.js";

// Milliseconds between reads of a running job's last page. Its hosts save their logs as often.
const INTERVAL = 10000;

// The job and try that are shown, and the job's attempts.
let view = null;
// With no attempt, the latest is shown. With neither start nor end, the page follows the log's end.
let place = {};
let drawn = null;
let read = { state: null, at: 0 };

function go(changes) {
  place = { attempt: place.attempt, host: place.host, ...changes };
  return load();
}

function chooser(name, numbers, chosen, onChange) {
  if (numbers.length < 2) return null;
  const options = numbers.map((each) => new Option(`${name} ${each}`, each, false, each === chosen));
  const node = Object.assign(element("select", "", ...options), { ariaLabel: name });
  node.addEventListener("change", () => onChange(Number(node.value)));
  return node;
}

function controls({ start, end, chunks, first_line, count, attempts, attempt, hosts, host }) {
  const step = (label, isPossible, changes) =>
    Object.assign(button(label, "action", () => go(changes)), { disabled: !isPossible });
  const [from, to] = [first_line, first_line + count - 1].map((n) => n.toLocaleString("en"));
  const steps = [
    step("Start", start > 0, { start: 0 }),
    step("Earlier", start > 0, { end: start }),
    step("Later", end < chunks, { start: end }),
    step("End", end < chunks, {}),
  ];
  return [
    chooser("Attempt", attempts, attempt, (number) => go({ attempt: number, host: null })),
    chooser(view.job.shards ? "Worker" : "Host", hosts, host, (number) => go({ host: number })),
    ...(start > 0 || end < chunks ? steps : []),
    element("span", "muted", count ? `Lines ${from} to ${to}` : "Nothing is stored yet."),
  ];
}

async function load() {
  const [asked, { job, try_number }, text] = [place, view, part("log-lines")];
  const attempts = job.attempts.map(({ number }) => number);
  const attempt = asked.attempt ?? attempts.at(-1);
  read = { state: job.state, at: Date.now() };
  const page = await get("lines", { try_number, ...asked, attempt }).catch((error) => error);
  if (asked !== place) return;
  if (page instanceof Error) {
    read.state = null;
    return fill(part("log-controls"), page.message, (why) => [element("span", "muted", why)]);
  }
  const { lines, ...position } = page;
  fill(part("log-controls"), { ...position, count: lines.length, attempts, attempt }, controls);
  // A refresh leaves a person who has scrolled up where they are.
  const wasAtEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 5;
  fill(text, lines, () => [lines.join("\n")]);
  if (asked.start === undefined && (wasAtEnd || asked !== drawn)) text.scrollTop = text.scrollHeight;
  else if (asked !== drawn) text.scrollTop = 0;
  drawn = asked;
}

export async function refreshLog(next) {
  const { job, try_number, may_download_log, is_live } = next;
  if (job.id !== view?.job.id || try_number !== view.try_number) {
    place = {};
    read.state = null;
    fill(part("log-lines"), [], () => []);
  }
  view = next;
  part("log").hidden = job.is_cached;
  fill(part("log-download"), [try_number, may_download_log], () => [
    may_download_log && link("Download the log", address("log", { try_number }), { download: "" }),
  ]);
  const isFresh = !is_live || Date.now() - read.at < INTERVAL;
  if (part("log-reader").open && (job.state !== read.state || !isFresh)) await load();
}

part("log-reader").addEventListener("toggle", ({ target }) => target.open && go({}));
