// The search, the condition and the order, and a chip for each filter in force.
import { SEARCHES, address, filters, go, link, searchFor } from "./address.js";
import { data, post, url } from "./api.js";
import { FACETS, wording } from "./facets.js";
import { byId, say, showAlert } from "./page.js";
import { element } from "./shared.js";

const [words, kind] = byId("search").elements;
const [condition] = byId("where").elements;
const [sort, order] = ["sort", "order"].map(byId);
const CHIPS = {
  like: (id) => `Similar to ${id.slice(0, 8)}`,
  upload: (name) => element("span", {}, "Similar to ", element("img", { src: url("upload", { name }), alt: "your picture" })),
  text: (text) => `Looks like “${text}”`,
  find: (text) => `Has “${text}”`,
  where: (text) => `Where ${text}`,
  area: () => "An area of the map",
};

export function showTools() {
  const now = filters();
  const searched = [...kind.options].find(({ value }) => now.has(value));
  if (searched) kind.value = searched.value;
  words.value = now.get(kind.value) ?? "";
  condition.value = now.get("where") ?? "";
  sort.options[0].textContent = SEARCHES.some((name) => now.has(name)) ? "Nearest first" : "Listed order";
  sort.value = now.get("sort") ?? "";
  order.hidden = [0, sort.length - 1].includes(sort.selectedIndex);
  order.textContent = now.get("order") === "asc" ? "↑ lowest first" : "↓ highest first";
  byId("chips").replaceChildren(...[...address()].map(([name, value]) => chip(name, value)));
}

function chip(name, value) {
  const text = Object.hasOwn(FACETS, name) ? `${FACETS[name]}: ${wording(name, value)}` : Object.hasOwn(CHIPS, name) && CHIPS[name](value);
  const href = link({ [name]: address().getAll(name).filter((other) => other !== value) });
  return text ? element("a", { className: "chip", href, title: "Remove this filter" }, element("bdi", {}, text), "×") : "";
}

async function searchByPicture(file) {
  if (!file || !data.features) return;
  say("Reading your picture…");
  try {
    go(searchFor("upload", (await post("upload", {}, file)).name));
  } catch (error) {
    showAlert("refusal", error.message);
  }
  say("");
}

// So that the next key moves or decides, and types nothing.
function submit(changes) {
  go(changes);
  byId("scroller").focus();
  return false;
}

export function startTools() {
  byId("search").onsubmit = () => {
    const typed = words.value.trim() || null;
    return submit(kind.value === "text" ? { ...searchFor("text", typed), find: null } : { text: null, find: typed });
  };
  kind.onchange = () => words.value && byId("search").requestSubmit();
  byId("where").onsubmit = () => submit({ where: condition.value.trim() || null });
  sort.onchange = () => submit({ sort: sort.value });
  order.onclick = () => submit({ order: address().get("order") === "asc" ? null : "asc" });
  byId("to-facets").onclick = () => byId("samples").classList.toggle("filtering");
  byId("to-upload").onclick = () => byId("upload").click();
  byId("upload").onchange = async ({ target }) => {
    await searchByPicture(target.files[0]);
    target.value = "";
  };
  document.onpaste = ({ clipboardData }) => searchByPicture(clipboardData.files[0]);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    searchByPicture(event.dataTransfer.files[0]);
  };
  const shapes = byId("shapes").control;
  shapes.onchange = () => document.body.classList.toggle("bare", !shapes.checked);
}
