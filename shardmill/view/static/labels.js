// Asking for a class. A new one must be chosen as such, so that a slip of the keyboard adds none.
import { byId } from "./page.js";
import { element } from "./shared.js";

const MOST_SHOWN = 12;
const [dialog, choices] = ["relabel", "choices"].map(byId);
const [field] = dialog.querySelector("form").elements;

// Gives the class, or null. The suggestion is offered first.
export function askForLabel(classes, suggestion) {
  let [offered, chosen, answer] = [[], 0, null];

  function finish(label) {
    answer = label;
    dialog.close();
  }

  function choose(place) {
    chosen = place;
    for (const [at, option] of [...choices.children].entries()) option.ariaSelected = at === chosen;
  }

  function offer() {
    const typed = field.value.trim();
    const lower = typed.toLowerCase();
    const rank = (name) => [name === typed, name.toLowerCase() === lower, name === suggestion, name.toLowerCase().startsWith(lower), true].indexOf(true);
    const known = classes.filter((name) => name.toLowerCase().includes(lower)).sort((a, b) => rank(a) - rank(b)).slice(0, MOST_SHOWN);
    offered = typed && !known.some((name) => rank(name) < 2) ? [...known, typed] : known;
    choices.replaceChildren(...offered.map((name, place) =>
      element("div", { role: "option", onclick: () => finish(name) },
        element("bdi", {}, name),
        element("small", {}, place === known.length ? "↓ and Enter add this class" : name === suggestion ? "suggested" : ""))));
    choose(known.length && (typed || known[0] === suggestion) ? 0 : -1);
  }

  field.oninput = offer;
  field.onkeydown = (event) => {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (by) choose(Math.max(0, Math.min(chosen + by, offered.length - 1)));
    return !by;
  };
  field.form.onsubmit = ({ submitter }) => {
    if (!submitter.value) finish(null);
    else if (chosen in offered) finish(offered[chosen]);
    return false;
  };
  field.value = "";
  offer();
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(answer)));
}
