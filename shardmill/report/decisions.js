// The reader's marks, and the file that `audit.decisions` reads.
const data = JSON.parse(document.getElementById("data").textContent);

if (data.map) drawMap(document.getElementById("map"), data.map, data.classes.length ? "class" : "pictures");

(() => {
  const CHOICES = { keep: "Keep", drop: "Drop", relabel: "Relabel" };
  // Apostrophes count too, so that a reader can always take exactly one away.
  const FORMULA = /^'*(\s*[=+\-@]|[\t\r])/;
  const NAMING = ["id", "path", "source", "url", "file", "filename", "file_name"];
  const cards = [...document.querySelectorAll(".card[data-id]")];
  const bar = document.getElementById("decisions");
  const dialog = document.querySelector("dialog");
  const field = dialog.querySelector("input");
  const addClass = document.getElementById("add-class");
  // Ids are stable between versions, so marks are kept by the dataset's name.
  const storageKey = `shardmill decisions ${data.name}`;
  const outcome = (line) => (line ? `${line.decision} ${line.label}` : "");
  const named = ([name, decision, label, reason]) => [name, { decision, label, reason }];
  const earlier = data.earlier.lines.map(named);
  const settled = new Map([...earlier, ...data.earlier.applied.map(named)]);
  let marks = new Map();
  let hasStorage = true;

  // Another tab may have marked since, so every use starts from what is stored.
  function load() {
    try {
      if (hasStorage) marks = new Map(JSON.parse(localStorage.getItem(storageKey)));
    } catch {
      // Without storage, marks last as long as the page is open.
    }
  }

  function change(edit) {
    load();
    edit();
    try {
      localStorage.setItem(storageKey, JSON.stringify([...marks]));
    } catch {
      hasStorage = false;
    }
    show();
  }

  // The marks that this version does not follow yet. One that the file has overruled since is spent too.
  function pending() {
    load();
    return new Map([...marks].filter(([name, mark]) => {
      const now = outcome(settled.get(name));
      return !now || (now === mark.over && now !== outcome(mark));
    }));
  }

  function show() {
    const fresh = pending();
    for (const card of cards) {
      const { decision, label } = fresh.get(card.dataset.id) ?? settled.get(card.dataset.id) ?? {};
      if (decision) card.dataset.decision = decision;
      else delete card.dataset.decision;
      card.querySelector("output").textContent = decision === "relabel" ? `→ ${label}` : "";
      for (const button of card.querySelectorAll("button")) {
        button.setAttribute("aria-pressed", button.value === decision);
      }
    }
    bar.hidden = !fresh.size;
    const before = earlier.length ? `, and ${earlier.length} from earlier rounds` : "";
    bar.querySelector("output").textContent = `${fresh.size} new decision${fresh.size === 1 ? "" : "s"}${before}`;
  }

  function choose(card, decision) {
    const id = card.dataset.id;
    if (pending().get(id)?.decision === decision) change(() => marks.delete(id));
    else if (decision === "relabel") askForLabel(card);
    else change(() => mark(id, { decision, label: "" }));
  }

  function mark(name, line) {
    marks.delete(name);
    marks.set(name, { ...line, over: outcome(settled.get(name)) });
  }

  function askForLabel(card) {
    const names = document.getElementById("class-names");
    if (!names.children.length) {
      for (const value of data.classes) names.append(element("option", { value }));
    }
    field.value = card.dataset.suggested ?? "";
    field.oninput();
    dialog.querySelector("form").onsubmit = ({ submitter }) => {
      if (submitter.value === "relabel") change(() => mark(card.dataset.id, { decision: "relabel", label: field.value }));
    };
    dialog.showModal();
    field.select();
  }

  function cell(text) {
    const inert = FORMULA.test(text) ? `'${text}` : text;
    return /[",;\t\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
  }

  function download() {
    const fresh = pending();
    // A path and an id may name one sample, and the last line holds, so the marks go last.
    const all = [...earlier.filter(([name]) => !fresh.has(name)), ...fresh];
    const rows = all.map(([id, { decision, label, reason = "" }]) => [id, decision, label, reason]);
    const width = rows.some((row) => row[3]) ? 4 : 3;
    const lines = [["id", "decision", "label", "reason"], ...rows].map((row) =>
      row.slice(0, width).map(cell).join(",") + "\r\n");
    // Without the byte order mark, Excel misreads UTF-8.
    const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
    element("a", { href, download: "decisions.csv" }).click();
  }

  function parse(text) {
    const separator = text.match(/[,;\t]/)?.[0] ?? ",";
    const cells = new RegExp(`(?:"((?:[^"]|"")*)"|([^${separator}\\r\\n]*))(${separator}|\\r?\\n|\\r|$)`, "g");
    const rows = [[]];
    for (const [, quoted, bare, end] of text.matchAll(cells)) {
      rows.at(-1).push(quoted?.replaceAll('""', '"') ?? bare);
      if (end !== separator) rows.push([]);
    }
    return rows.filter((row) => row.some(Boolean));
  }

  function addEarlier(text) {
    const [header = [], ...rows] = parse(text);
    const titles = header.map((title) => title.trim().toLowerCase());
    if (!titles.includes("decision") || !NAMING.some((name) => titles.includes(name))) {
      return "That file has no id and decision columns.";
    }
    const added = new Map();
    for (const [place, row] of rows.entries()) {
      const read = (name) => {
        const written = (row[titles.indexOf(name)] ?? "").trim();
        return written[0] === "'" && FORMULA.test(written.slice(1)) ? written.slice(1) : written;
      };
      const decision = read("decision").toLowerCase();
      if (!decision) continue;
      if (!Object.hasOwn(CHOICES, decision)) return `Row ${place + 2} is not keep, drop or relabel; nothing was added.`;
      const name = NAMING.map(read).find(Boolean) ?? "";
      added.delete(name);
      added.set(name, { decision, label: read("label"), reason: read("reason") });
    }
    const own = pending();
    change(() => {
      for (const [name, line] of added) {
        if (outcome(line) !== outcome(settled.get(name))) mark(name, line);
      }
      for (const [name, line] of own) mark(name, line);
    });
    return `Read ${added.size}. Where both decide on an image, this page's mark stays.`;
  }

  const labelled = data.classes.length > 0 || !data.allClasses;
  const offered = Object.entries(CHOICES).filter(([value]) => labelled || value !== "relabel");
  for (const card of cards) {
    const buttons = offered.map(([value, text]) =>
      element("button", { value, onclick: () => choose(card, value) }, text));
    card.querySelector("figcaption").append(element("output"));
    card.append(element("div", { className: "choices" }, ...buttons));
  }
  field.oninput = () => {
    // So that a slip of the keyboard adds no class.
    const unknown = data.allClasses && field.value !== "" && !data.classes.includes(field.value);
    addClass.hidden = !unknown;
    Object.assign(addClass.control, { required: unknown, checked: false });
  };
  document.getElementById("download").onclick = download;
  document.getElementById("clear").onclick = () => {
    if (confirm("Clear the marks that this browser holds for the dataset?")) change(() => marks.clear());
  };
  document.getElementById("earlier").onchange = async ({ target: { files: [file] } }) => {
    if (file) document.getElementById("loaded").textContent = addEarlier(await file.text());
  };
  addEventListener("storage", show);
  show();
})();
