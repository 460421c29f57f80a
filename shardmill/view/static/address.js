// The part of the address after # holds the view.
import { data } from "./api.js";

export const SEARCHES = ["like", "upload", "text"];
// These say where the reader is, and the others which samples match.
const PLACES = ["open", "with", "at", "tab"];

export const address = () => new URLSearchParams(location.hash.slice(1));

export function filters() {
  const found = address();
  for (const name of PLACES) found.delete(name);
  // A finding's samples come most suspect first, unless another order is asked for.
  const findings = [...found.getAll("flag"), ...found.getAll("status")].filter((name) => Object.hasOwn(data.scores, name));
  if (findings.length === 1 && !["sort", ...SEARCHES].some((name) => found.has(name))) {
    found.set("sort", data.scores[findings[0]]);
  }
  return found;
}

// Each change is a value, a list of them, or null for none. Other filters lead to the top of the grid.
export function link(changes) {
  const next = address();
  if (Object.keys(changes).some((name) => !PLACES.includes(name))) for (const name of PLACES) next.delete(name);
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values ?? []].flat()) next.append(name, value);
  }
  return `#${next}`;
}

export const searchFor = (name, value) => ({ like: null, upload: null, text: null, sort: null, order: null, [name]: value });

export function go(changes) {
  location.hash = link(changes);
}

// For a step that Back should skip, and that the page has taken already.
export function note(changes) {
  history.replaceState(null, "", link(changes));
}
