// What is shown and chosen. A sample is known by its row in the table, and `cursor` is a place in `rows`.
import { filters } from "./address.js";
import { get } from "./api.js";
import { say } from "./page.js";

export const state = { rows: new Int32Array(), cursor: 0, selected: new Set(), open: null, cards: new Map() };
// The marks, by row, that are on their way to the file.
export const unsaved = new Map();

const listeners = [];
const fresh = new Set();
const MOST_CARDS = 20000;
let loading = false;
let generation = 0;

export const onChange = (listener) => listeners.push(listener);

export function changed() {
  for (const listener of listeners) listener();
}

export function markOf({ row, mark }) {
  return unsaved.has(row) ? unsaved.get(row) : (state.cards.get(row) ?? { mark }).mark;
}

// One request at a time. Its answer redraws the page, which then asks for what it still lacks.
export async function loadCards(rows) {
  const missing = rows.filter((row) => !fresh.has(row));
  if (loading || !missing.length) return;
  if (state.cards.size > MOST_CARDS) forgetCards();
  const asked = generation;
  loading = true;
  const cards = await get("cards", [...filters(), ["row", missing]]).catch((error) => say(error.message, true));
  loading = false;
  if (asked === generation) {
    if (!cards) return;
    for (const card of cards) {
      state.cards.set(card.row, card);
      fresh.add(card.row);
    }
  }
  changed();
}

// They stay on the page until their successors come.
export function outdateCards() {
  generation++;
  fresh.clear();
}

export function forgetCards() {
  outdateCards();
  state.cards.clear();
}
