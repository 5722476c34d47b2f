// One machine's audit records, newest first. What happened while a command ran stands under it.

import { changedFiles, fileLabel } from "./changes.js";
import { element, mark } from "./elements.js";

const DECISION_TONES = { allowed: "good", denied: "bad", failed: "warn" };
// These say nothing that other records do not.
const QUIET_CALLS = new Set([
  ...["exec", "start_job", "run_code", "read_job"],
  ...["create_isolated_machine", "create_service", "create_run", "pause_machine"],
]);
const EVENTS = {
  machine_paused: "Paused",
  machine_resumed: "Resumed",
  machine_cut_off: "Cut off",
  machine_destroyed: "Destroyed",
};

// Items for `drawList`. `outputOf` gives the element with a job's output, if that belongs here.
export function timeline(records, runningJobs, outputOf) {
  const entries = [];
  const open = new Map();
  for (const record of records) {
    if (record.event === "job_started") {
      entries.push({ record, network: new Map() });
      open.set(record.job, entries.at(-1));
    } else if (record.event === "job_ended" && open.has(record.job)) {
      open.get(record.job).end = record;
      open.delete(record.job);
    } else if (record.event === "egress" || record.event === "credential_used") {
      addTraffic(entries, open, record);
    } else if (isRefusedAgain(entries.at(-1)?.record, record)) {
      entries.at(-1).count++;
    } else if (!(record.outcome === "ok" && QUIET_CALLS.has(record.operation))) {
      entries.push({ record, count: 1 });
    }
  }
  if (!entries.length) return [["none", null, () => [element("p", "quiet", "Nothing on record.")]]];
  const today = new Date().toDateString();
  const withOutput = new Set();
  return entries.reverse().map((entry) => {
    const { record, end, network, count } = entry;
    const isRunning = runningJobs.includes(record.job);
    // A job that a restore has brought back ends twice, and only its last output is kept.
    const isJob = record.event.startsWith("job_") && !isRunning && !withOutput.has(record.job);
    const output = isJob && withOutput.add(record.job) && outputOf(record.job);
    const data = [today, end?.hash, [...(network?.values() ?? [])], count, isRunning, !output];
    return [record.hash, data, () => item(entry, isRunning, output)];
  });
}

function isRefusedAgain(last, record) {
  const gist = (each) => JSON.stringify([each.operation, each.outcome, each.command, each.arguments]);
  return last && record.event === "call" && record.outcome !== "ok" && gist(last) === gist(record);
}

function addTraffic(entries, open, record) {
  const { credential, decision, host, method, path, reason } = record;
  const key = JSON.stringify([credential, decision, host, method, path, reason]);
  // A count comes up to a second after what it repeats, and so may come after its job's end.
  let entry = record.count && entries.findLast((each) => each.network?.has(key));
  // The host cannot tell which of several commands made a connection.
  entry ||= open.get(record.job) ?? (open.size === 1 && [...open.values()][0]);
  if (!entry) {
    if (entries.at(-1)?.record.event !== "network") {
      entries.push({ record: { ...record, event: "network" }, network: new Map() });
    }
    entry = entries.at(-1);
  }
  const count = (entry.network.get(key)?.count ?? 0) + (record.count ?? 1);
  entry.network.set(key, { ...record, count });
}

function item({ record, end, network, count }, isRunning, output) {
  const moment = new Date(record.time);
  const isToday = moment.toDateString() === new Date().toDateString();
  const day = !isToday && element("span", "day", moment.toLocaleDateString([], { dateStyle: "medium" }));
  const time = element("time", "quiet", day, moment.toLocaleTimeString());
  time.title = [record.time, record.who].filter(Boolean).join(", by ");
  const parts =
    record.event === "job_started"
      ? command(record, end, isRunning)
      : [element("div", "line", happening(record), count > 1 && mark(`\u00d7${count}`))];
  const traffic = [...(network?.values() ?? [])].map(trafficLine);
  return [time, element("div", "entry", parts, traffic, output)];
}

function command(start, end, isRunning) {
  const outcome = end ? ending(end) : [mark(isRunning ? "running" : "end unknown", "info")];
  const leased = (start.credentials ?? []).map((name) => mark(`leased ${name}`, "key"));
  const cut = start.is_cut && mark("cut short here; the audit log has it whole", "warn");
  return [
    element("pre", "command", start.command),
    element("div", "line", outcome, start.user === "root" && mark("root", "warn"), leased, cut),
    end?.files && element("ul", "files", fileLines(end.files)),
  ];
}

function ending(end) {
  const text = end.status === "exited" ? `exit ${end.exit_code}` : end.status.replace("_", " ");
  const ms = end.duration_ms;
  return [
    mark(text, end.status === "exited" && end.exit_code === 0 ? "good" : "bad"),
    end.rolled_back && mark("rolled back", "info"),
    end.processes_left && mark(`${end.processes_left} left running`),
    ms > 0 && element("span", "quiet", ms < 1000 ? `${ms} ms` : `${(ms / 1000).toFixed(1)} s`),
  ].filter(Boolean);
}

const fileLines = (files) => changedFiles(files).map((each) => element("li", "", fileLabel(each)));

function trafficLine(record) {
  const { credential, decision, method, host, path, reason, count } = record;
  const target = host && `${method ? `${method} ` : ""}${host}${path ?? ""}`;
  return element(
    "div",
    "line",
    credential ? mark(`used ${credential}`, "key") : mark(decision, DECISION_TONES[decision]),
    target ? element("code", "", target) : "given to the machine itself",
    count > 1 && mark(`\u00d7${count}`),
    reason && element("span", "quiet", reason),
  );
}

function happening(record) {
  const reason = record.reason && record.reason !== "asked" ? `: ${record.reason}` : "";
  const why = record.who ? ` by ${record.who}` : reason;
  switch (record.event) {
    case "call":
      return call(record);
    case "machine_created":
      return [record.parent ? `Forked from ${record.parent}` : "Created"];
    case "copy_ended":
      return [`Copy ended, after ${record.size_bytes.toLocaleString()} bytes: ${record.outcome}`];
    case "network":
      return ["Network"];
    case "job_ended":
      return ["An earlier command ended", ...ending(record)];
    default:
      return [(EVENTS[record.event] ?? record.event.replaceAll("_", " ")) + why];
  }
}

function call({ operation, outcome, command: text, arguments: given = {} }) {
  const shown = Object.entries(given).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return [
    element("strong", "", operation),
    outcome !== "ok" && mark(outcome, "bad"),
    element("code", "quiet", [text, ...shown].filter(Boolean).join(" ")),
  ];
}
