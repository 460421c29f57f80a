// Boxes, outlines, masks and keypoints, as SVG in the pixels of their picture.
import { data } from "./api.js";

const classNumbers = new Map(data.classes.map((name, place) => [name, place]));

export function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const rect = ([x, y, width, height], attributes = {}) => svg("rect", { x, y, width, height, ...attributes });

export const colourOf = (label) => `hsl(${(((classNumbers.get(label) ?? 0) * 137.5 + 50) % 360).toFixed()} 90% 60%)`;

export function drawObject({ label, bbox, polygons, rle, keypoints }, height, named) {
  const parts = [];
  if (polygons?.length) parts.push(svg("path", { class: "region", d: polygons.map((ring) => `M${ring.join(" ")}Z`).join("") }));
  if (rle) parts.push(svg("path", { class: "runs", d: runsPath(rle, height) }));
  if (bbox) parts.push(rect(bbox));
  if (keypoints?.length) parts.push(...drawKeypoints(keypoints, data.skeletons[label]));
  if (bbox && named) parts.push(svg("text", { x: bbox[0], y: bbox[1], dx: "0.25em", dy: "1.1em" }, label ?? ""));
  return svg("g", { color: colourOf(label), "data-label": label ?? "" }, ...parts);
}

function drawKeypoints(numbers, skeleton) {
  const points = Array.from({ length: numbers.length / 3 }, (_, at) => numbers[3 * at + 2] > 0 && `${numbers[3 * at]} ${numbers[3 * at + 1]}`);
  // COCO counts a skeleton's ends from 1.
  const limbs = (Array.isArray(skeleton) ? skeleton : []).map((ends) => [points[ends?.[0] - 1], points[ends?.[1] - 1]]);
  return [
    svg("path", { d: limbs.map(([from, to]) => (from && to ? `M${from}L${to}` : "")).join("") }),
    svg("path", { class: "points", d: points.map((point) => (point ? `M${point}h0` : "")).join("") }),
  ];
}

// COCO's compressed counts: runs down the columns, off and on in turn, five bits to a character.
function runsPath(text, height) {
  const counts = [];
  for (let at = 0; at < text.length; ) {
    let [count, unit, bits] = [0, 1, 0];
    do {
      bits = text.charCodeAt(at++) - 48;
      count += (bits & 31) * unit;
      unit *= 32;
    } while (bits & 32);
    counts.push(count - (bits & 16 ? unit : 0) + (counts.length > 2 ? counts.at(-2) : 0));
  }
  let [path, start] = ["", 0];
  for (const [place, count] of counts.entries()) {
    const end = start + count;
    if (place % 2 && count > 0) {
      const [left, right] = [Math.floor(start / height), Math.floor(end / height)];
      if (left === right) path += `M${left} ${start % height}h1v${count}h-1Z`;
      else path += `M${left} ${start % height}h1V0H${right + 1}V${end % height}h-1V${height}H${left}Z`;
    }
    start = end;
  }
  return path;
}
