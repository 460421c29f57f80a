// Small things that every part of the page uses.
export const byId = (id) => document.getElementById(id);

export const number = (count) => count.toLocaleString("en");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const figures = (value) => (Number.isInteger(value) || Math.abs(value) >= 100 ? number(Math.round(value)) : value.toPrecision(Math.abs(value) < 0.1 ? 2 : 3));

export function say(text, failed = false) {
  byId("said").textContent = text;
  byId("said").classList.toggle("wrong", failed);
}

export function showAlert(id, text) {
  Object.assign(byId(id), { hidden: !text, textContent: text ?? "" });
}
