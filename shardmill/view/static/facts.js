// All that the version says of the open sample.
import { link } from "./address.js";
import { data, get } from "./api.js";
import { makeCard, tag } from "./card.js";
import { byId, number } from "./page.js";
import { colourOf } from "./shapes.js";
import { element } from "./shared.js";

const ORIGINS = {
  output: (size) => `The original is out of reach, so this is the output's copy, of ${size}.`,
  thumbnail: (size) => `The original is out of reach, so this is the store's thumbnail, of ${size}.`,
  unread: () => "The run never read this file, so no decision brings it back.",
};

const part = (title, ...children) => element("div", { className: "part" }, element("h2", {}, title), ...children);
const aside = (text) => element("p", { className: "aside" }, text);

function swatch(colour, text) {
  const dot = element("i");
  dot.style.background = colour;
  return element("span", {}, dot, element("bdi", {}, text));
}

// Pointing at a class singles out its objects.
function objectLegend(objects) {
  const counts = Map.groupBy(objects, ({ label }) => label ?? "");
  return element("div", { className: "legend" }, ...[...counts].map(([label, members]) => {
    const entry = swatch(colourOf(label), members.length > 1 ? `${label} ×${members.length}` : label);
    const single = (on) => {
      for (const shape of byId("stages").querySelectorAll("[data-label]")) shape.classList.toggle("faint", on && shape.dataset.label !== label);
    };
    return Object.assign(entry, { onpointerenter: () => single(true), onpointerleave: () => single(false) });
  }));
}

// A click shows the other sample beside this one.
function strip(sample, cards) {
  return element("div", { className: "strip" }, ...cards.map((card) =>
    element("a", { href: link({ open: sample.id, with: card.id }) }, makeCard(card, 110))));
}

// An empty place now, and what the server says once it has.
function later(name, sample, fill) {
  const place = element("div");
  get(name, { row: sample.row }).then(fill, (error) => aside(error.message)).then((content) => place.append(content));
  return place;
}

function caption({ text, score, dropped }) {
  const notes = [dropped && "dropped", score !== null && `score ${score.toFixed(2)}`].filter(Boolean).join(", ");
  return element("li", { className: dropped ? "gone" : "" }, element("q", {}, text), notes && element("small", {}, ` ${notes}`));
}

export function showFacts(sample) {
  const findings = new Set([sample.status, ...sample.flags]);
  const parts = [element("div", { className: "part" },
    element("div", { className: "tags" }, ...[...findings].map(tag)),
    sample.reason ? element("p", { id: "reason" }, sample.reason) : "",
    sample.read ? later("origin", sample, ({ origin, size }) => (origin in ORIGINS ? aside(ORIGINS[origin](size.join("×"))) : "")) : "",
  )];
  if (sample.captions.length) parts.push(part("Captions", element("ul", { id: "captions" }, ...sample.captions.map(caption))));
  if (sample.objects.length) parts.push(part("Objects", objectLegend(sample.objects)));
  if (sample.masked) {
    parts.push(part("Mask values", later("mask-legend", sample, (values) => element("div", { className: "legend" },
      ...values.map(({ value, color, share }) => swatch(color, `${value}: ${(100 * share).toFixed(1)}%`))))));
  }
  if (sample.copy_count) parts.push(part(`Matched to this one: ${number(sample.copy_count)}`, strip(sample, sample.copies)));
  if (data.features && sample.embedded) parts.push(part("Neighbours", later("neighbors", sample, (cards) => strip(sample, cards))));
  const columns = sample.columns.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]);
  byId("facts").replaceChildren(...parts, part("Columns", element("dl", {}, ...columns)));
}
