// Signing in, polling, the banner, and which machine is shown.

import { byId, draw } from "./elements.js";
import { forkTree, usageTiles } from "./machines.js";
import { clearPane, isViewOnly, Pane } from "./pane.js";
import { ask } from "./server.js";

const POLL_MS = 2000;
const IS_NARROW = matchMedia("(width < 820px)");

let overview = null;
let pane = null;
// The address that `pane` is for.
let paneHash;
// Why the last poll failed, and what the last action had to say.
let outage = "";
let notice = { message: "" };
let polls = 0;
let timer;

// The address is `#ID`, or `#ID/ANCESTOR` for a destroyed machine that this one was forked from.
const address = () => location.hash.slice(1).split("/");
const idOf = (machine) => machine.machine_id ?? machine.machine;
const rows = () => (overview ? [...overview.machines, ...overview.closed] : []);
const selected = () => rows().find((each) => idOf(each) === address()[0]);

// An address with a name, or with nothing, comes to mean one machine for good.
function pinSelection() {
  const named = !selected() && rows().find((each) => [each.machine, ""].includes(address()[0]));
  if (named) history.replaceState(null, "", `#${idOf(named)}`);
}

async function poll() {
  clearTimeout(timer);
  const mine = ++polls;
  try {
    const latest = await ask("overview");
    if (mine !== polls) return;
    [overview, outage] = [latest, ""];
    pinSelection();
    show();
    if (selected()?.machine_id) await pane.history.readOn(selected());
  } catch (error) {
    if (mine !== polls) return;
    if (error.status === 401 || error.status === 403) return signOut(error.message);
    if (error.status !== 404) [outage, notice] = [error.message, { message: "" }];
  }
  if (mine !== polls) return;
  show();
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
}

// If the server did not answer, the poll says whether that is still so.
function report(answer) {
  notice = answer.status ? answer : { message: "" };
  poll();
}

function showBanner() {
  const text = outage || notice.message || (overview?.notes.join(" ") ?? "");
  draw(byId("problem"), text, () => [text]);
  byId("banner").hidden = !text;
  byId("banner").classList.toggle("calm", !outage && notice.status === 200);
  byId("dismiss").hidden = Boolean(outage) || !notice.message;
}

function show() {
  const machine = selected();
  showBanner();
  byId("main").hidden = !overview;
  byId("detail").hidden = !machine;
  byId("gone").hidden = Boolean(machine) || !rows().length;
  byId("sign-out").hidden = !overview;
  byId("sign-out").textContent = sessionStorage.getItem("token") ? "Sign out" : "Use a token";
  byId("view-only").hidden = !overview || !isViewOnly(overview);
  byId("tenant").textContent = overview?.tenant ?? "";
  if (overview) byId("sign-in").hidden = true;
  const { usage, machines, closed } = overview ?? {};
  draw(byId("usage"), usage, () => (usage ? usageTiles(usage) : []));
  draw(byId("machines"), [machines, closed, machine], () => (overview ? forkTree(overview, machine) : []));
  if (!machine || paneHash !== location.hash) {
    pane?.close();
    clearPane();
    pane = machine ? new Pane(address()[1], report) : null;
    paneHash = machine && location.hash;
  }
  pane?.show(overview, machine);
}

function signOut(why = "") {
  const hadToken = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  clearTimeout(timer);
  polls++;
  [overview, outage, notice] = [null, hadToken ? why : "", { message: "" }];
  byId("confirm").close();
  byId("question").textContent = "";
  show();
  byId("sign-in").hidden = false;
  byId("token").focus();
}

byId("dismiss").onclick = () => {
  notice = { message: "" };
  showBanner();
};
byId("sign-out").onclick = () => {
  history.replaceState(null, "", "/");
  signOut();
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").value = "";
  poll();
};
// On a phone the pane is below the list.
byId("machines").onclick = (event) => {
  const row = event.target.closest("a");
  if (!row || !IS_NARROW.matches) return;
  event.preventDefault();
  location.hash = row.hash;
  show();
  byId("detail").scrollIntoView();
};
addEventListener("hashchange", () => {
  notice = { message: "" };
  show();
  poll();
});
document.addEventListener("visibilitychange", () => !document.hidden && overview && poll());
poll();
