// The keyboard.
import { act } from "./decisions.js";
import { closeDetail, findSimilar, openRow, step, swap, togglePair } from "./detail.js";
import { moveTo, selectAll, stride, toggle } from "./grid.js";
import { byId } from "./page.js";
import { state } from "./state.js";

const inGrid = (work) => () => state.open === null && state.rows.length && work();

const KEYS = {
  k: () => act("keep"),
  d: () => act("drop"),
  r: () => act("relabel"),
  s: () => act("suggested"),
  c: () => act("clear"),
  z: () => act("undo"),
  a: inGrid(selectAll),
  " ": inGrid(() => toggle(state.cursor)),
  enter: inGrid(() => openRow(state.rows[state.cursor])),
  escape: () => (state.open === null ? selectAll(false) : closeDetail()),
  f: findSimilar,
  p: togglePair,
  x: swap,
  b: () => byId("shapes").control.click(),
  "/": inGrid(() => byId("search").elements[0].select()),
  "?": () => byId("help").showModal(),
};

function distance(key) {
  const { line, screen } = state.open === null ? stride() : { line: 1, screen: 1 };
  const all = state.rows.length;
  return { arrowleft: -1, arrowright: 1, arrowup: -line, arrowdown: line, pageup: -screen, pagedown: screen, home: -all, end: all }[key];
}

function press(event) {
  const [key, { target }] = [event.key?.toLowerCase(), event];
  if (byId("samples").hidden || document.querySelector("dialog[open]") || event.altKey) return;
  if (target.matches("select, input[type=search]")) return key === "escape" && byId("scroller").focus();
  // What was reached with Tab keeps the keys that work it.
  if (target.matches("a, button, input") && ["enter", " "].includes(key)) return;
  if ((event.ctrlKey || event.metaKey) && (event.shiftKey || !["a", "z"].includes(key))) return;
  const by = distance(key);
  if (by && state.open === null) moveTo(state.cursor + by, event.shiftKey);
  else if (by) step(by);
  else if (!Object.hasOwn(KEYS, key)) return;
  // A key that is held down must not decide on one sample after another.
  else if (!event.repeat) KEYS[key]();
  event.preventDefault();
}

export function startKeys() {
  addEventListener("keydown", press);
  // After a click, Enter and Space are the grid's again.
  addEventListener("click", ({ target, detail }) => detail && target.closest("a, button, input:not([type=search])")?.blur());
  byId("to-help").onclick = KEYS["?"];
}
