// The report's counts and map, which lead into the grid. The server escapes the text in their HTML.
import { data, get } from "./api.js";
import { byId } from "./page.js";
import { drawMap, element } from "./shared.js";

const LEAST_DRAG = 6;
const counts = byId("counts");
let filled = false;

const leadTo = (view) => (location.hash = `#${new URLSearchParams(view)}`);

export async function showOverview() {
  if (filled) return;
  filled = true;
  const progress = element("p", { className: "aside" }, "Counting…");
  counts.replaceChildren(progress);
  try {
    progress.insertAdjacentHTML("beforebegin", (await get("overview")).html);
    progress.textContent = "Drawing the map…";
    const map = data.features && (await get("map"));
    progress.remove();
    if (map) showMap(map);
  } catch (error) {
    progress.textContent = error.message;
    filled = false;
  }
}

function showMap({ html, points, ids }) {
  byId("overview").insertAdjacentHTML("afterend", html);
  const section = byId("map");
  section.querySelector("p").append(" ", element("b", {}, "Drag over an area to see all of its samples, or click an image to find similar ones."));
  const canvas = section.querySelector("canvas");
  const outline = canvas.parentNode.appendChild(element("div", { className: "area", hidden: true }));
  let [from, corners] = [null, null];
  const pointAt = drawMap(section, points, data.classes.length ? "class" : "pictures", (point) => corners || leadTo({ like: ids[point] }));

  canvas.addEventListener("pointerdown", ({ offsetX, offsetY, pointerId }) => {
    [from, corners] = [[offsetX, offsetY], null];
    canvas.setPointerCapture(pointerId);
  });
  canvas.addEventListener("pointermove", ({ offsetX: x, offsetY: y, pointerId }) => {
    if (!canvas.hasPointerCapture(pointerId) || (!corners && Math.hypot(x - from[0], y - from[1]) < LEAST_DRAG)) return;
    corners = [Math.min, Math.max].map((pick) => [pick(x, from[0]), pick(y, from[1])]);
    const [[left, top], [right, bottom]] = corners;
    outline.style.cssText = `left:${left}px;top:${top}px;width:${right - left}px;height:${bottom - top}px`;
    outline.hidden = false;
  });
  canvas.addEventListener("lostpointercapture", () => (outline.hidden = true));
  canvas.addEventListener("pointerup", () => {
    if (corners) leadTo({ area: corners.flatMap((corner) => pointAt(...corner)).map((share) => share.toFixed(3)) });
  });
}
