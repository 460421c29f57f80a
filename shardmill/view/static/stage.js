// A whole picture with its shapes, to zoom into and move about.
import { url } from "./api.js";
import { drawObject, svg } from "./shapes.js";
import { element } from "./shared.js";

const MOST_ZOOM = 64;

// `onMove` hears of each change that the reader makes. A view is a box, as shares of the picture's size.
export function makeStage(sample, onMove) {
  const { row, width, height } = sample;
  if (!sample.read) return { node: element("div", { className: "stage blank" }, "no picture"), show() {} };
  const layer = (href, attributes) => svg("image", { href, width, height, preserveAspectRatio: "none", ...attributes });
  const picture = layer(url("picture", { row }));
  const shapes = svg("g", { class: "shapes" }, sample.masked ? layer(url("mask", { row }), { class: "mask" }) : "");
  for (const one of sample.objects) shapes.append(drawObject(one, height, true));
  const marks = svg("g", { class: "places" });
  const drawing = svg("svg", { role: "img", "aria-label": sample.name }, picture, shapes, marks);
  const node = element("div", { className: "stage" }, drawing);
  let view;

  const scale = () => Math.min(node.clientWidth / (view[2] * width), node.clientHeight / (view[3] * height));

  function show(box = [0, 0, 1, 1]) {
    view = box;
    drawing.setAttribute("viewBox", view.map((share, at) => share * (at % 2 ? height : width)).join(" "));
    // Text keeps its size on the screen, and enlarged pixels stay square.
    drawing.style.fontSize = `${12 / (scale() || 1)}px`;
    drawing.classList.toggle("enlarged", scale() >= 4);
  }

  function move(box) {
    const within = (at) => Math.max(Math.min(0, 1 - box[at + 2]), Math.min(box[at], Math.max(0, 1 - box[at + 2])));
    show([within(0), within(1), box[2], box[3]]);
    onMove?.(view);
  }

  function zoom({ clientX, clientY }, wanted) {
    const longer = Math.max(view[2], view[3]);
    const factor = Math.max(wanted, 1 / MOST_ZOOM / longer);
    if (longer * factor >= 1) return move([0, 0, 1, 1]);
    const point = new DOMPoint(clientX, clientY).matrixTransform(drawing.getScreenCTM().inverse());
    const [x, y] = [point.x / width, point.y / height];
    move([x + (view[0] - x) * factor, y + (view[1] - y) * factor, view[2] * factor, view[3] * factor]);
  }

  node.onwheel = (event) => {
    event.preventDefault();
    zoom(event, Math.exp(Math.max(-0.4, Math.min(event.deltaY / (event.ctrlKey ? 100 : 400), 0.4))));
  };
  node.ondblclick = (event) => zoom(event, view[2] < 1 ? MOST_ZOOM : 1 / 4);
  node.onpointerdown = ({ pointerId }) => node.setPointerCapture(pointerId);
  node.onpointermove = ({ pointerId, movementX, movementY }) => {
    if (!node.hasPointerCapture(pointerId)) return;
    move([view[0] - movementX / scale() / width, view[1] - movementY / scale() / height, view[2], view[3]]);
  };
  picture.onerror = () => node.replaceChildren(element("div", { className: "blank" }, "no picture"));
  show();
  new ResizeObserver(() => show(view)).observe(node);
  return { node, show, marks };
}
