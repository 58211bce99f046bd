// What a person has chosen, kept in the address so that a reload or a shared link shows the same.
// It is the fragment of Airflow's own address: Airflow uses the query, and carries it to other pages.

export const chosen = () => Object.fromEntries(new URLSearchParams(parent.location.hash.slice(1)));

const listeners = [];
const announce = () => listeners.forEach((listener) => listener());

export const onChoice = (listener) => listeners.push(listener);

// An empty value goes back to the default.
export function choose(changes) {
  const entries = Object.entries({ ...chosen(), ...changes }).filter(([, value]) => value || value === 0);
  // Once a page of the navigation has loaded, Airflow copies the frame's address over its own.
  for (const { history, location } of new Set([window, parent])) {
    const address = Object.assign(new URL(location.href), { hash: new URLSearchParams(entries) });
    history.replaceState(history.state, "", address);
  }
  announce();
}

choose({});
parent.addEventListener("hashchange", announce);
