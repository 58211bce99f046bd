// Follows the theme and the font of Airflow's page, or the system's theme outside it.

import { repaintCharts } from "./charts.js";

export function followTheme() {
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
