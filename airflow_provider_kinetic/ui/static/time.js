// Times in the zone that the person has set in Airflow's UI, written as Airflow writes them.

const SETTING = "timezone";

export function zone() {
  try {
    const timeZone = JSON.parse(localStorage.getItem(SETTING)) ?? undefined;
    return new Intl.DateTimeFormat("en", { timeZone }).resolvedOptions().timeZone;
  } catch {
    return "UTC";
  }
}

export function onZoneChange(listener) {
  addEventListener("storage", ({ key }) => key === SETTING && listener());
}

// Sweden writes 2026-01-31 09:05:00.
export const moment = (seconds) => new Date(seconds * 1000).toLocaleString("sv-SE", { timeZone: zone() });

// The server ends some of its sentences with a time in UTC, as it does for the task's log.
export const inZone = (text) =>
  text.replace(/(\d{4}-\d\d-\d\d) (\d\d:\d\d(?::\d\d)?) UTC$/, (_, day, time) =>
    moment(Date.parse(`${day}T${time}Z`) / 1000).slice(0, `${day} ${time}`.length),
  );
