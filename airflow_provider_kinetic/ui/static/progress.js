// When a running job last made progress, and where its processes are.

import { post } from "./api.js";
import { element, part, showText } from "./dom.js";
import { duration } from "./format.js";

// Output that is this many seconds newer than the last metric or commit may hide a hang.
const NOTABLE_GAP = 5;

let shownTry = null;

const ago = (seconds) => element("b", "", `${duration(seconds)} ago`);

export function drawProgress({ progress, may_ask_for_stacks }, tryNumber) {
  if (!progress || tryNumber !== shownTry) part("stacks").replaceChildren();
  shownTry = tryNumber;
  part("progress").hidden = !progress;
  if (!progress) return;
  const { seconds, seconds_since_work, is_stalled } = progress;
  const words = [`${is_stalled ? "Stalled. " : ""}Last reported progress `, ago(seconds)];
  if (seconds_since_work > seconds + NOTABLE_GAP) {
    words.push(", but only output. Last metric or commit ", ago(seconds_since_work));
  }
  part("progress").classList.toggle("warning", is_stalled);
  part("last-progress").replaceChildren(...words);
  part("ask").hidden = !may_ask_for_stacks;
}

async function showStacks({ target }) {
  const asked = shownTry;
  target.disabled = true;
  showText(target, "Asking the job…");
  const [summary, ...lines] = await post("stacks", { try_number: asked }).catch((error) => [
    error.message,
  ]);
  const stacks = lines.length ? [element("pre", "", lines.join("\n"))] : [];
  if (asked === shownTry) part("stacks").replaceChildren(element("p", "", summary), ...stacks);
  target.disabled = false;
  showText(target, "Show the stacks");
}

part("ask").addEventListener("click", showStacks);
