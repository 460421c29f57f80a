// One sample at full size, alone or beside another.
import { address, go, link, note } from "./address.js";
import { data, get, url } from "./api.js";
import { markTag, tag } from "./card.js";
import { showFacts } from "./facts.js";
import { moveTo } from "./grid.js";
import { byId, number, say } from "./page.js";
import { showDifferences } from "./pair.js";
import { element } from "./shared.js";
import { makeStage } from "./stage.js";
import { changed, loadCards, onChange, state } from "./state.js";

const detail = byId("detail");
let shown = [];
let showsPairs = true;
let asked = 0;

export function openRow(row) {
  history.pushState(null, "", link({}));
  state.open = row;
  return show({ row });
}

export function closeDetail() {
  history.pushState(null, "", link({ open: null, with: null }));
  followAddress();
}

export function followAddress() {
  if (address().has("open")) return show({ id: address().get("open") }, address().get("with"));
  [detail.hidden, state.open, shown] = [true, null, []];
  asked++;
  byId("stages").replaceChildren();
  byId("facts").replaceChildren();
  changed();
}

export function step(by) {
  const before = state.cursor;
  moveTo(before + by);
  if (state.open === null || state.cursor === before) return;
  state.open = state.rows[state.cursor];
  show({ row: state.open });
}

export function togglePair() {
  if (!shown.length) return;
  showsPairs = shown.length < 2;
  show({ row: shown[0].row });
}

export function swap() {
  if (shown.length === 2) go({ open: shown[1].id, with: shown[0].id });
}

export function findSimilar() {
  const id = shown[0]?.id ?? state.cards.get(state.rows[state.cursor])?.id;
  if (id && data.features) location.hash = `#${new URLSearchParams({ like: id })}`;
}

// `beside` is an id, empty for none, or null for the sample's own match.
async function show(which, beside = null) {
  const mine = ++asked;
  const isCurrent = () => mine === asked;
  let samples;
  try {
    const sample = await get("sample", which);
    const other = beside ? { id: beside } : beside === null && showsPairs && sample.match !== null && { row: sample.match };
    samples = other ? [sample, await get("sample", other)] : [sample];
  } catch (error) {
    if (isCurrent()) {
      note({ open: null, with: null });
      followAddress();
    }
    return say(error.message, true);
  }
  if (!isCurrent()) return;
  const [sample] = (shown = samples);
  const place = state.rows.indexOf((state.open = sample.row));
  note({ open: sample.id, with: beside ?? (showsPairs ? null : "") });
  detail.hidden = false;
  detail.focus();
  byId("steps-bar").querySelector("output").textContent = place < 0 ? "Not in the grid" : `${number(place + 1)} of ${number(state.rows.length)}`;
  Object.assign(byId("to-pair"), { hidden: sample.match === null && samples.length < 2, ariaPressed: samples.length === 2 });
  byId("swap").hidden = samples.length < 2;
  showFacts(sample);
  showPictures(samples, isCurrent);
  if (place >= 0) moveTo(place);
  else changed();
  const next = state.cards.get(state.rows[place + 1]);
  if (place >= 0 && next?.read) new Image().src = url("picture", { row: next.row });
}

async function showPictures(samples, isCurrent) {
  let across = null;
  const stages = samples.map((sample, side) => makeStage(sample, (view) => stages[1 - side]?.show(across?.(view, side) ?? view)));
  byId("stages").classList.toggle("pair", samples.length === 2);
  byId("stages").replaceChildren(...samples.map((sample, side) => element("figure", {}, heading(sample), stages[side].node)));
  byId("difference").hidden = samples.length < 2 || !samples.every(({ read }) => read);
  if (!byId("difference").hidden) across = await showDifferences(samples, stages, isCurrent);
}

function heading({ label, name, split, width, height, status, row }) {
  const buttons = ["Keep", "Drop"].map((text) => element("button", { value: text.toLowerCase(), row }, text));
  return element("figcaption", {},
    element("div", {},
      element("b", { title: label }, label || name),
      element("span", { className: "aside" }, [split, width && `${width}×${height}`, label && name].filter(Boolean).join(" · "))),
    element("output"),
    tag(status),
    ...(shown.length === 2 ? buttons : []),
  );
}

export function startDetail(decideOn) {
  detail.tabIndex = -1;
  byId("close").onclick = closeDetail;
  byId("previous").onclick = () => step(-1);
  byId("next").onclick = () => step(1);
  byId("to-pair").onclick = togglePair;
  byId("swap").onclick = swap;
  byId("to-similar").onclick = findSimilar;
  byId("stages").onclick = ({ target }) => target.matches("button") && decideOn([target.row], target.value);
  onChange(() => {
    for (const [side, output] of byId("stages").querySelectorAll("output").entries()) {
      if (shown[side]) output.replaceChildren(markTag(shown[side]));
    }
    loadCards(shown.map(({ row }) => row));
  });
}
