// Where the two pictures of a pair differ: outlined on both, and enlarged below them.
import { get, url } from "./api.js";
import { byId, counted } from "./page.js";
import { rect, svg } from "./shapes.js";
import { element } from "./shared.js";

const ENLARGED = 4;
const VERDICTS = {
  identical: () => "The two files are identical.",
  unaligned: () => "These two can't be laid over each other, so they differ all over.",
  alike: ({ levels }) => `No place stands out: they differ by at most ${levels} levels of 255.`,
  places: ({ places, levels }) => `They differ most in ${counted(places.length, "outlined place")}, by up to ${levels} levels of 255.`,
};

const inPixels = (box, { width, height }) => box.map((share, at) => share * (at % 2 ? height : width));

// A square around the box, with some of its surroundings.
function around(box, sample) {
  const [x, y, width, height] = inPixels(box, sample);
  const side = Math.max(1.2 * Math.max(width, height), Math.max(sample.width, sample.height) / 12);
  return [x + (width - side) / 2, y + (height - side) / 2, side, side];
}

function enlargement(place, samples, stages) {
  const squares = samples.map((sample, side) => around(place.boxes[side], sample));
  const crops = samples.map(({ row, width, height }, side) =>
    svg("svg", { viewBox: squares[side].join(" ") }, svg("image", { href: url("picture", { row }), width, height, preserveAspectRatio: "none" })));
  const button = element("button", { title: `Differs by ${place.levels} levels. Click to zoom both pictures.` }, ...crops);
  button.onclick = () => {
    const zoomed = button.ariaPressed === "true";
    for (const other of button.parentNode.children) other.ariaPressed = other === button && !zoomed;
    for (const [side, { width, height }] of samples.entries()) {
      stages[side].show(zoomed ? undefined : squares[side].map((length, at) => length / (at % 2 ? height : width)));
    }
  };
  return button;
}

// Gives the function that finds a view of one side in the other.
export async function showDifferences(samples, stages, isCurrent) {
  const box = byId("difference");
  box.replaceChildren(element("p", { className: "aside" }, "Comparing…"));
  const found = await get("differences", { row: samples.map(({ row }) => row) }).catch((error) => ({ error }));
  if (!isCurrent()) return null;
  const sentences = [found.error?.message ?? VERDICTS[found.verdict](found)];
  if (found.mirrored) sentences.push("One is mirrored.");
  if (found.origins?.some((origin) => origin !== "original")) sentences.push("An original is gone, so a stored copy was compared.");
  for (const [side, sample] of samples.entries()) {
    const common = found.common?.[side];
    if (common && common[2] * common[3] < 0.95) {
      stages[side].marks.append(rect(inPixels(common, sample), { class: "common" }));
      sentences.push(`Only the dashed part of the ${side ? "second" : "first"} is in both.`);
    }
    for (const place of found.places ?? []) stages[side].marks.append(rect(inPixels(place.boxes[side], sample)));
  }
  const crops = (found.places ?? []).slice(0, ENLARGED).map((place) => enlargement(place, samples, stages));
  box.replaceChildren(element("p", {}, sentences.join(" ")), element("div", { className: "crops" }, ...crops));
  return found.common && ((view, side) => {
    const [from, to] = [found.common[side], found.common[1 - side]];
    if (view[2] >= 1 && view[3] >= 1) return view;
    const [x, y, width, height] = view.map((share, at) => (at < 2 ? share - from[at] : share) / from[2 + (at % 2)]);
    return [to[0] + (found.mirrored ? 1 - x - width : x) * to[2], to[1] + y * to[3], width * to[2], height * to[3]];
  });
}
