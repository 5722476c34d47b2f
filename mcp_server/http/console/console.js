// Signing in, polling and actions.

import { byId, draw } from "./elements.js";
import { facts, forkTree, marks, usageTiles } from "./machines.js";
import { timeline } from "./timeline.js";

const POLL_MS = 2000;
const POLL_TIMEOUT_MS = 30_000;
const ACTION_TIMEOUT_MS = 600_000;
const MAX_RECORDS = 2000;

let overview = null;
let history = { machineId: null, records: [] };
// The machine in the pane, on which the buttons act.
let shown;
let actionProblem = "";
let isActing = false;
let polls = 0;
let timer;

// A name can pass to another machine, so a request about one also gives its id.
async function ask(method, path, machineId, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    method,
    headers: {
      ...(token && { Authorization: `Bearer ${token}` }),
      ...(machineId && { "Firecell-Machine-Id": machineId }),
      ...(body && { "Content-Type": "application/json" }),
    },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(method === "GET" ? POLL_TIMEOUT_MS : ACTION_TIMEOUT_MS),
  }).catch(() => Promise.reject(new Error("The server does not answer.")));
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  const message = answer.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function selected() {
  return overview?.machines.find((each) => `#${each.machine_id}` === location.hash);
}

// An address with a name, or with nothing, comes to mean one machine for good.
function pinSelection() {
  const named = (each) => [`#${each.machine}`, ""].includes(location.hash);
  const machine = selected() ?? overview.machines.find(named);
  if (machine) window.history.replaceState(null, "", `#${machine.machine_id}`);
}

async function poll() {
  clearTimeout(timer);
  const mine = ++polls;
  try {
    const latest = await ask("GET", "/console/overview");
    if (mine !== polls) return;
    overview = latest;
    pinSelection();
    const longer = selected() && (await readOn(selected()));
    if (mine !== polls) return;
    history = longer ?? history;
    show(overview.notes.join(" "));
  } catch (error) {
    if (mine !== polls) return;
    if (error.status === 401 || error.status === 403) return signOut(error.message);
    show(error.status === 404 ? "" : error.message);
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
}

async function readOn({ machine, machine_id }) {
  const known = history.machineId === machine_id ? history : { records: [], readAt: 0 };
  const query = `after=${known.records.at(-1)?.hash ?? ""}&read_at=${known.readAt}`;
  const more = await ask("GET", `/console/machines/${machine}/timeline?${query}`, machine_id);
  const records = [...known.records, ...more.records].slice(-MAX_RECORDS);
  return { machineId: machine_id, records, readAt: more.read_at };
}

function show(problem) {
  const machine = (shown = selected());
  byId("problem").textContent = actionProblem || problem;
  byId("problem").hidden = !(actionProblem || problem);
  byId("main").hidden = !overview;
  byId("detail").hidden = !machine;
  byId("gone").hidden = Boolean(machine) || !overview?.machines.length;
  byId("sign-out").hidden = !sessionStorage.getItem("token");
  byId("tenant").textContent = overview?.tenant ?? "";
  if (!overview) return;
  byId("sign-in").hidden = true;
  const { usage, machines, services } = overview;
  draw(byId("usage"), usage, () => (usage ? usageTiles(usage) : []));
  draw(byId("machines"), [machines, services, machine], () => forkTree(overview, machine));
  if (machine) showMachine(machine);
}

function showMachine(machine) {
  const records = history.machineId === machine.machine_id ? history.records : null;
  const running = machine.jobs.map((each) => each.job);
  draw(byId("name"), machine.machine, () => [machine.machine]);
  draw(byId("marks"), machine, () => marks(machine));
  draw(byId("facts"), machine, () => facts(machine));
  draw(byId("timeline"), [machine.machine_id, records?.at(-1)?.hash, !records, running], () =>
    records ? timeline(records, running) : [],
  );
  byId("pause").disabled = isActing || machine.state !== "running";
  byId("hibernate").disabled = isActing || !["running", "paused"].includes(machine.state);
  byId("destroy").disabled = isActing;
}

function signOut(why = "") {
  const hadToken = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  clearTimeout(timer);
  polls++;
  [overview, history, actionProblem] = [null, { machineId: null, records: [] }, ""];
  for (const id of ["usage", "machines", "name", "marks", "facts", "timeline"]) {
    draw(byId(id), undefined, () => []);
  }
  show(hadToken ? why : "");
  byId("sign-in").hidden = false;
  byId("token").focus();
}

async function act({ machine, machine_id }, method, action, body) {
  [isActing, actionProblem] = [true, ""];
  show("");
  try {
    await ask(method, `/v1/machines/${machine}${action}`, machine_id, body);
  } catch (error) {
    const isGone = error.status === 404;
    actionProblem = isGone ? `${machine} was already gone, so nothing was done.` : error.message;
  }
  isActing = false;
  await poll();
}

function suspend(hibernate) {
  act(shown, "POST", "/suspend", { hibernate });
}

byId("pause").onclick = () => suspend(false);
byId("hibernate").onclick = () => suspend(true);
byId("destroy").onclick = () => {
  const machine = shown;
  byId("question").textContent = `Destroy ${machine.machine}, with its processes and files?`;
  byId("really").onclick = () => {
    byId("confirm").close();
    act(machine, "DELETE", "");
  };
  byId("confirm").showModal();
};
byId("keep").onclick = () => byId("confirm").close();
byId("sign-out").onclick = () => {
  window.history.replaceState(null, "", "/");
  signOut();
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").value = "";
  poll();
};
addEventListener("hashchange", () => {
  actionProblem = "";
  show("");
  poll();
});
document.addEventListener("visibilitychange", () => !document.hidden && overview && poll());
poll();
