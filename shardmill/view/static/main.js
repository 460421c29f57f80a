// Shows whatever the address says.
import { SEARCHES, address, filters, go } from "./address.js";
import { data, request } from "./api.js";
import { decideOn, refresh, startDecisions } from "./decisions.js";
import { followAddress, openRow, startDetail } from "./detail.js";
import { showCounts } from "./facets.js";
import { resetGrid, startGrid } from "./grid.js";
import { startKeys } from "./keys.js";
import { showOverview } from "./overview.js";
import { byId, counted, number, showAlert } from "./page.js";
import { forgetCards, state } from "./state.js";
import { showTools, startTools } from "./tools.js";

let wanted = null;

async function showMatches(query) {
  wanted = `${query}`;
  const searching = SEARCHES.some((name) => query.has(name));
  // No key may decide on the last view's samples meanwhile.
  Object.assign(state, { rows: new Int32Array(), selected: new Set() });
  forgetCards();
  resetGrid(0);
  showTools();
  showAlert("refusal", null);
  byId("total").textContent = searching ? "Searching…" : "Loading…";
  const found = await request("rows", query).then((response) => response.arrayBuffer()).catch((error) => error);
  if (wanted !== `${query}`) return;
  if (found instanceof Error) showAlert("refusal", found.message);
  else state.rows = new Int32Array(found);
  const among = searching && data.total > data.nearest ? ` of the nearest ${number(data.nearest)}` : "";
  byId("total").textContent = counted(state.rows.length, "sample") + among;
  resetGrid(Math.trunc(address().get("at")) || 0);
  showCounts();
}

async function show() {
  const overview = address().get("tab") === "overview";
  byId("samples").hidden = document.querySelector("footer").hidden = byId("to-overview").ariaPressed = overview;
  byId("counts").hidden = byId("to-samples").ariaPressed = !overview;
  if (overview) return showOverview();
  if (!address().has("open")) followAddress();
  if (wanted !== `${filters()}`) await showMatches(filters());
  if (address().has("open")) followAddress();
}

startTools();
startGrid(openRow);
startDetail(decideOn);
startDecisions();
startKeys();
byId("to-samples").onclick = () => go({ tab: null, open: null, with: null });
byId("to-overview").onclick = () => go({ tab: "overview" });
addEventListener("hashchange", show);
await refresh();
show();
