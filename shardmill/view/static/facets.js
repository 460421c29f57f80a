// The lists of filters, each value with the number of samples that choosing it would give.
import { address, filters, go, link } from "./address.js";
import { data, get } from "./api.js";
import { byId, number } from "./page.js";
import { element } from "./shared.js";

export const FACETS = { status: "Status", flag: "Flag", decision: "Your decision", split: "Split", source: "Source", class: "Class" };
const MOST_SHOWN = 200;
const SEARCHED_FROM = 16;
const groups = new Map();
let asked = 0;

export function wording(facet, value) {
  if (facet === "class") return value || "no label";
  if (facet === "status" && value === "dropped") return "All that are not kept";
  return ["status", "flag"].includes(facet) && Object.hasOwn(data.titles, value) ? data.titles[value] : value;
}

export async function showCounts() {
  const mine = ++asked;
  // The grid says what is wrong with a filter.
  const counts = await get("counts", filters()).catch(() => null);
  if (!counts || mine !== asked) return;
  for (const facet of Object.keys(FACETS)) {
    if (!groups.has(facet)) groups.set(facet, makeGroup(facet));
    groups.get(facet).counts = counts[facet];
    fill(facet);
  }
}

function makeGroup(facet) {
  const search = element("input", { type: "search", placeholder: "Find", ariaLabel: `Find a ${facet}`, oninput: () => fill(facet) });
  const list = element("ul");
  const box = element("div", { className: "facet" }, element("h2", {}, FACETS[facet]), search, list);
  box.dataset.facet = facet;
  byId("facets").append(box);
  return { box, search, list };
}

function fill(facet) {
  const { box, search, list, counts } = groups.get(facet);
  const chosen = address().getAll(facet);
  const typed = search.value.toLowerCase();
  const present = counts.filter(([value, count]) => chosen.includes(value) || (count && value.toLowerCase().includes(typed)));
  const shown = present.filter(([value], place) => place < MOST_SHOWN || chosen.includes(value));
  const most = shown.reduce((largest, [, count]) => Math.max(largest, count), 1);
  search.hidden = counts.length < SEARCHED_FROM;
  box.hidden = (!shown.length && !typed) || (counts.length < 2 && !["flag", "status"].includes(facet));
  list.replaceChildren(...shown.map(([value, count]) => item(facet, value, count, most, chosen)));
  if (present.length > shown.length) list.append(element("li", { className: "aside" }, `and ${number(present.length - shown.length)} more`));
}

function item(facet, value, count, most, chosen) {
  const [on, text] = [chosen.includes(value), wording(facet, value)];
  const others = chosen.filter((one) => one !== value);
  const tick = element("input", { type: "checkbox", checked: on, ariaLabel: `Also ${text}` });
  tick.onchange = () => go({ [facet]: on ? others : [...chosen, value] });
  const only = element("a", { href: link({ [facet]: on && !others.length ? null : [value] }), title: text }, element("bdi", {}, text), element("span", {}, number(count)));
  const made = element("li", {}, tick, only);
  if (["status", "flag"].includes(facet) && Object.hasOwn(data.titles, value)) made.className = value;
  made.style.setProperty("--share", `${(100 * count) / most}%`);
  made.dataset.value = value;
  return made;
}
