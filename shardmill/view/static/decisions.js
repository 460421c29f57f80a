// Deciding and undoing, one request after another, and noticing what other tabs and programs decide.
import { data, get, post } from "./api.js";
import { step } from "./detail.js";
import { showCounts } from "./facets.js";
import { selectAll } from "./grid.js";
import { askForLabel } from "./labels.js";
import { byId, counted, number, say, showAlert } from "./page.js";
import { element } from "./shared.js";
import { changed, onChange, outdateCards, state, unsaved } from "./state.js";

const ASKS_FROM = 500;
const POLL_MILLISECONDS = 3000;
const DONE = { keep: "Kept", drop: "Dropped", relabel: "Relabelled", suggested: "Relabelled", clear: "Cleared" };
const buttons = Object.fromEntries([...byId("actions").children].map((button) => [button.value, button]));
// What this tab can undo, also after a reload.
const changes = JSON.parse(sessionStorage.getItem(location.pathname)) ?? [];
let queue = Promise.resolve();
let waiting = 0;
let file = { labels: [] };
let lost = null;

const isSelection = () => state.open === null && state.selected.size > 0;

function targets() {
  if (isSelection()) return [...state.selected];
  return state.open === null ? [...state.rows.subarray(state.cursor, state.cursor + 1)] : [state.open];
}

export async function act(action) {
  if (buttons[action].hidden) return;
  if (action === "undo") return enqueue(undo);
  const [rows, several] = [targets(), isSelection()];
  if (!rows.length) return;
  let label = "";
  if (action === "relabel") {
    const suggestion = state.cards.get(rows[0])?.suggested_label;
    if ((label = await askForLabel([...new Set([...data.classes, ...file.labels])], suggestion)) === null) return;
  }
  if (rows.length >= ASKS_FROM && !confirm(`${buttons[action].firstChild.data.trim()}: ${counted(rows.length, "sample")}?`)) return;
  decideOn(rows, action, label);
  if (several) selectAll(false);
  else if (action !== "clear" && rows[0] === state.rows[state.cursor]) step(1);
}

export function decideOn(rows, decision, label = "") {
  for (const row of rows) {
    const card = state.cards.get(row);
    if (!card?.decidable) continue;
    if (decision !== "suggested") unsaved.set(row, decision === "clear" ? null : { decision, label: label || null });
    else if (card.suggested_label) unsaved.set(row, { decision: "relabel", label: card.suggested_label });
  }
  enqueue(async () => {
    const outcome = await post("decide", { decision, label }, JSON.stringify(rows));
    if (outcome.change) changes.push(outcome.change);
    const why = decision === "suggested" ? "with no suggestion" : "that no decision acts on (unread, or in audit.avoid)";
    const done = outcome.changed ? `${DONE[decision]} ${counted(outcome.changed, "sample")}${label && ` as ${label}`}. Saved.` : "Nothing changed.";
    say(outcome.skipped ? `${done} Left out ${number(outcome.skipped)} ${why}.` : done);
  });
}

async function undo() {
  if (!changes.length) return say("Nothing to undo.");
  const outcome = await post("undo", { change: changes.at(-1) });
  changes.pop();
  const left = outcome.skipped ? ` Left ${number(outcome.skipped)} that changed since.` : "";
  say(`Undid the decision on ${counted(outcome.changed, "sample")}.${left}`);
  const place = state.rows.indexOf(outcome.row);
  if (outcome.changed === 1 && place >= 0 && waiting === 1) step(place - state.cursor);
}

function enqueue(work) {
  if (!waiting++) lost = null;
  say("Saving…");
  changed();
  queue = queue.then(work).catch((error) => (lost = `Not saved: ${error.message}`)).then(() => {
    sessionStorage.setItem(location.pathname, JSON.stringify(changes));
    if (--waiting) return;
    for (const [row, mark] of lost ? [] : unsaved) Object.assign(state.cards.get(row) ?? {}, { mark });
    unsaved.clear();
    if (lost) say("Not saved.", true);
    outdateCards();
    changed();
    refresh();
  });
}

export async function refresh() {
  const now = await get("decisions").catch((error) => ({ problem: error.message }));
  showAlert("problem", lost ?? now.problem);
  if (now.problem || waiting || now.revision === file.revision) return;
  const first = !file.revision;
  file = now;
  const pending = now.pending ? `${number(now.pending)} to apply` : "all applied";
  const parts = now.decided || now.pending ? [element("span", {}, `${counted(now.decided, "decision")} · `), pending] : ["No decisions"];
  byId("decided").replaceChildren(...parts);
  byId("decided").classList.toggle("pending", now.pending > 0);
  if (first) return;
  outdateCards();
  changed();
  showCounts();
}

async function poll() {
  if (!document.hidden && !waiting) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

export function startDecisions() {
  for (const button of Object.values(buttons)) button.onclick = () => act(button.value);
  buttons.suggested.hidden = !data.suggests;
  byId("select-all").onclick = () => selectAll(!state.selected.size);
  byId("decided").onclick = () => byId("apply").showModal();
  onChange(() => {
    byId("target").textContent = isSelection() ? `${number(state.selected.size)} selected` : state.open !== null && byId("stages").children.length > 1 ? "First picture:" : "";
    byId("select-all").textContent = state.selected.size ? "Select none" : `Select all ${number(state.rows.length)}`;
    byId("select-all").hidden = state.open !== null || !state.rows.length;
    buttons.undo.disabled = !changes.length && !waiting;
  });
  addEventListener("focus", refresh);
  addEventListener("beforeunload", (event) => waiting && event.preventDefault());
  setTimeout(poll, POLL_MILLISECONDS);
}
