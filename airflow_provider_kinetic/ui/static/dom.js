// All that a job wrote reaches the page through these, as text nodes and never as markup.

import { zone } from "./time.js";

export const part = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export function button(label, className, onClick) {
  const node = element("button", className, label);
  node.addEventListener("click", onClick);
  return node;
}

// Airflow's frame may not open tabs or navigate, and in older versions not download either. So
// the click is passed to a link in Airflow's own page.
export function link(label, href, attributes = {}) {
  const node = Object.assign(element("a", "", label), { href, ...attributes });
  node.addEventListener("click", (event) => {
    if (parent === window || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    Object.assign(parent.document.createElement("a"), { href: node.href, ...attributes }).click();
  });
  return node;
}

export const badge = (state) => element("span", `badge ${state}`, state.replaceAll("_", " "));

export const fact = (term, value) =>
  element("div", "", element("dt", "", term), element("dd", "", value));

export function showText(node, text) {
  node.textContent = text ?? "";
  node.hidden = !text;
}

const drawn = new WeakMap();

// Drawing only what has changed keeps a selection, an open traceback and a scroll position.
export function fill(node, data, draw) {
  const key = JSON.stringify([data, zone()]);
  if (drawn.get(node) === key) return;
  drawn.set(node, key);
  node.replaceChildren(...draw(data).filter(Boolean));
}
