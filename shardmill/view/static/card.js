// One sample in the grid, or in a strip beside an open one.
import { url } from "./api.js";
import { figures } from "./page.js";
import { drawObject, svg } from "./shapes.js";
import { element } from "./shared.js";
import { markOf } from "./state.js";

export const tag = (name) => element("span", { className: `tag ${name}` }, name);

export function markTag(card) {
  const mark = markOf(card);
  if (!mark) return "";
  return element("span", { className: `mark ${mark.decision}` }, mark.label === null ? mark.decision : `→ ${mark.label}`);
}

function picture(row, side, className = "") {
  const image = element("img", { src: url("picture", { row, side }), alt: "", draggable: false, className });
  image.onerror = () => image.replaceWith(className ? "" : blank());
  return image;
}

const blank = () => element("span", { className: "blank" }, "no picture");

// `side` is the size of its picture on the screen.
export function makeCard(card, side, withMatch = false) {
  const pixels = Math.ceil((side * devicePixelRatio) / 128) * 128;
  const frame = element("div", { className: "frame" }, card.read ? picture(card.row, pixels) : blank());
  if (card.masked) frame.append(element("img", { src: url("mask", { row: card.row, side: pixels }), alt: "", className: "shapes" }));
  if (withMatch && card.match !== null) frame.append(picture(card.match, 128, "match"));
  frame.append(element("div", { className: "tags" }), element("div", { className: "corner" }));
  const made = element("figure", { className: "card", title: card.name }, frame, element("figcaption"));
  made.dataset.id = card.id;
  updateCard(made, card);
  return made;
}

export function updateCard(made, card) {
  const mark = markOf(card);
  const shown = JSON.stringify([mark, card.value]);
  if (made.shown === shown) return;
  made.shown = shown;
  made.dataset.decision = mark?.decision ?? "";
  const flags = card.flags.filter((flag) => flag !== card.status).map(tag);
  for (const flag of flags) flag.classList.add("flag");
  made.querySelector(".tags").replaceChildren(card.status === "kept" ? "" : tag(card.status), ...flags);
  made.querySelector(".corner").replaceChildren(markTag(card));
  const suggestion = card.flags.includes("mislabeled") && card.suggested_label;
  made.querySelector("figcaption").replaceChildren(
    element("b", {}, element("bdi", {}, card.label || card.name), suggestion ? element("em", {}, ` ${suggestion}?`) : ""),
    element("span", {}, card.value === null ? card.split : figures(card.value)),
  );
}

export function addBoxes(made, card, objects) {
  if (!objects.length || !card.width) return;
  const drawn = svg("svg", { class: "shapes", viewBox: `0 0 ${card.width} ${card.height}` });
  for (const one of objects) drawn.append(drawObject(one));
  made.querySelector(".frame").firstChild.after(drawn);
}
