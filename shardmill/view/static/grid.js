// The grid. Only the cards in sight exist, and a page holds no more than a browser can scroll.
import { address, note } from "./address.js";
import { data, get } from "./api.js";
import { addBoxes, makeCard, updateCard } from "./card.js";
import { byId, number } from "./page.js";
import { element } from "./shared.js";
import { changed, loadCards, onChange, state } from "./state.js";

const PAGE = 20000;
const GAP = 8;
const CAPTION = 24;
const [scroller, grid, pager, size] = ["scroller", "grid", "pager", "size"].map(byId);
const cells = new Map();
let [columns, width, pitch, start, anchor] = [1, 1, 1, 0, 0];
let noting;

const end = () => Math.min(start + PAGE, state.rows.length);
const top = (place) => Math.floor((place - start) / columns) * pitch;
const bounded = (place) => Math.max(0, Math.min(place, state.rows.length - 1));

export const stride = () => ({ line: columns, screen: columns * Math.max(1, Math.floor(scroller.clientHeight / pitch)) });

export function resetGrid(place) {
  if (!scroller.clientWidth) return;
  columns = Math.max(1, Math.round((grid.clientWidth + GAP) / (size.valueAsNumber + GAP)));
  width = (grid.clientWidth + GAP) / columns - GAP;
  pitch = Math.round(width / data.aspect) + CAPTION + GAP;
  state.cursor = anchor = bounded(place);
  start = state.cursor - (state.cursor % PAGE);
  for (const known of cells.keys()) remove(known);
  grid.style.cssText = `height:${top(end() - 1) + pitch}px;--width:${width}px;--height:${pitch - CAPTION - GAP}px`;
  scroller.scrollTop = top(state.cursor) + pitch > scroller.clientHeight ? top(state.cursor) : 0;
  pager.hidden = state.rows.length <= PAGE;
  pager.children[1].textContent = `${number(start + 1)} to ${number(end())}`;
  changed();
}

export function moveTo(wanted, selecting = false) {
  const place = bounded(wanted);
  if (selecting) selectRange(state.cursor, place);
  if (place < start || place >= start + PAGE) resetGrid(place);
  state.cursor = place;
  scroller.scrollTop = Math.min(top(place), Math.max(scroller.scrollTop, top(place) + pitch + GAP - scroller.clientHeight));
  notePlace();
  changed();
}

export function toggle(place) {
  if (place >= state.rows.length) return;
  anchor = place;
  if (!state.selected.delete(state.rows[place])) state.selected.add(state.rows[place]);
  changed();
}

export function selectAll(all = state.selected.size < state.rows.length) {
  state.selected = new Set(all ? state.rows : []);
  changed();
}

function selectRange(from, to) {
  for (const row of state.rows.subarray(Math.min(from, to), Math.max(from, to) + 1)) state.selected.add(row);
}

function notePlace() {
  clearTimeout(noting);
  const rows = state.rows;
  noting = setTimeout(() => rows === state.rows && note({ at: state.cursor || null }), 300);
}

function remove(place) {
  // Without its address, a picture that is still on its way is given up.
  for (const image of cells.get(place).querySelectorAll("img")) image.removeAttribute("src");
  cells.get(place).remove();
  cells.delete(place);
}

function draw() {
  const from = Math.max(start, start + (Math.floor(scroller.scrollTop / pitch) - 1) * columns);
  const to = Math.min(end(), start + (Math.ceil((scroller.scrollTop + scroller.clientHeight) / pitch) + 1) * columns);
  for (const place of cells.keys()) if (place < from || place >= to) remove(place);
  const added = [];
  for (let place = from; place < to; place++) {
    const card = state.cards.get(state.rows[place]);
    if (!card) continue;
    if (!cells.has(place)) added.push([add(place, card), card]);
    const cell = cells.get(place);
    updateCard(cell, card);
    cell.classList.toggle("cursor", place === state.cursor);
    cell.ariaSelected = state.selected.has(card.row);
  }
  loadCards([...state.rows.subarray(from, Math.max(from, to))]);
  if (data.objects && added.length) drawBoxes(added);
}

function add(place, card) {
  const reviewing = ["flag", "status"].some((name) => address().getAll(name).some((value) => value !== "kept"));
  const cell = makeCard(card, Math.max(width, width / data.aspect), reviewing && width > 140);
  Object.assign(cell, { place, role: "option" });
  cell.style.cssText = `left:${((place - start) % columns) * (width + GAP)}px;top:${top(place)}px`;
  cell.firstChild.append(element("span", { className: "tick", title: "Select" }));
  cells.set(place, cell);
  return grid.appendChild(cell);
}

async function drawBoxes(added) {
  const found = await get("boxes", { row: added.map(([, card]) => card.row) }).catch(() => []);
  for (const [at, objects] of found.entries()) addBoxes(...added[at], objects);
}

// The cursor stays in sight, so that no key decides on a sample that isn't.
function follow() {
  const middle = top(state.cursor) + pitch / 2 - scroller.scrollTop;
  const lines = middle < 0 ? Math.ceil(-middle / pitch) : Math.min(0, Math.floor((scroller.clientHeight - middle) / pitch));
  if (lines && state.open === null && scroller.clientHeight > pitch) {
    state.cursor = Math.min(state.cursor + lines * columns, end() - 1);
    notePlace();
  }
  changed();
}

export function startGrid(open) {
  size.value = Math.min(3 * data.width, innerWidth < 600 ? 160 : 208);
  size.oninput = () => resetGrid(state.cursor);
  grid.onclick = (event) => {
    const place = event.target.closest(".card")?.place;
    if (place === undefined) return;
    state.cursor = place;
    if (event.shiftKey) selectRange(anchor, place);
    else if (event.ctrlKey || event.metaKey || event.target.matches(".tick") || state.selected.size) toggle(place);
    else open(state.rows[place]);
    changed();
  };
  pager.firstChild.onclick = () => moveTo(start - PAGE);
  pager.lastChild.onclick = () => moveTo(start + PAGE);
  scroller.onscroll = follow;
  let known;
  new ResizeObserver(() => {
    if (grid.clientWidth && known !== grid.clientWidth) resetGrid(state.cursor);
    else changed();
    known = grid.clientWidth || known;
  }).observe(scroller);
  onChange(draw);
}
