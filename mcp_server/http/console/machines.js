// The usage, the fork tree and one machine's facts.

import { counted, element, link, mark, term } from "./elements.js";

const STATE_TONES = { running: "good", failed: "bad", paused: "warn", unreachable: "warn" };
const KINDS = {
  isolated: "No machine can reach it",
  service: "Machines on its networks can reach it",
  run: "An agent runs inside it, from firecell run",
  delegated: "The agent of a run has made it",
};

export function usageTiles(usage) {
  const { now, limits } = usage;
  const gib = (mib) => (mib === undefined ? undefined : mib / 1024);
  return [
    tile("Machines", now.machines, limits.machines),
    tile("vCPUs", now.vcpus, limits.total_vcpus),
    tile("Memory, GiB", gib(now.memory_mib), gib(limits.total_memory_mib)),
    tile("Disk, GiB", now.disk_gib, limits.total_disk_gib),
    tile("Machine-hours this month", usage.machine_hours, limits.machine_hours_per_month),
    tile("Commands this month", usage.commands),
  ];
}

function tile(name, amount, most) {
  const number = (value) => value.toLocaleString(undefined, { maximumFractionDigits: 2 });
  if (most === undefined) return term(name, number(amount));
  const bar = Object.assign(element("progress"), { max: most || 1, value: amount });
  return term(name, number(amount), element("span", "quiet", ` of ${number(most)}`), bar);
}

export function marks({ state, boundary, kind }) {
  const titled = (made, title) => Object.assign(made, { title });
  const isHardware = boundary === "kvm";
  return [
    mark(state, STATE_TONES[state]),
    titled(mark(boundary, isHardware ? "" : "warn"), isHardware ? "" : "Not a hardware boundary"),
    titled(mark(kind, kind === "isolated" ? "" : "info"), KINDS[kind]),
  ];
}

export function forkTree({ machines, closed }, selected) {
  if (!machines.length && !closed.length) {
    return [element("p", "quiet", "None yet. Make one with firecell run, or have an agent do so.")];
  }
  const forks = Map.groupBy([...machines, ...closed], (machine) => machine.ancestor_id ?? null);
  const branch = (id) =>
    forks.has(id) &&
    element(
      "ul",
      "",
      forks.get(id).map((each) => element("li", "", row(each, selected), branch(each.machine_id))),
    );
  return [branch(null)];
}

function row(machine, selected) {
  const jobs = machine.jobs ?? [];
  const more = jobs.length > 1 && element("span", "quiet small", `and ${jobs.length - 1} more`);
  const made = link(
    machine.machine_id ?? machine.machine,
    "machine",
    element("strong", "", machine.machine),
    element("span", "marks", marks(machine)),
    jobs.length > 0 && element("span", "job", element("code", "", jobs.at(-1).command), more),
  );
  if (machine === selected) made.ariaCurrent = "true";
  return made;
}

// A name can pass to a stranger, so the parent is found by its id.
function parentLink(machine, parent) {
  if (parent) return link(parent.machine_id, "", parent.machine);
  return link(`${machine.machine_id}/${machine.parent_id}`, "", `${machine.parent} (destroyed)`);
}

export function facts(machine, parent) {
  const listed = (name, values) => values.length > 0 && term(name, values.join(", "));
  const time = (text) =>
    new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const { vcpus, memory_mib, disk_gib } = machine;
  return [
    term("Size", `${counted(vcpus, "vCPU")}, ${memory_mib} MiB, ${disk_gib} GiB`),
    term("Egress", machine.egress.join(", ") || "none"),
    listed("Networks", machine.networks),
    listed("Exposed ports", Object.keys(machine.ports)),
    machine.parent && machine.parent_id && term("Forked from", parentLink(machine, parent)),
    term("Expires", machine.expires_at ? time(machine.expires_at) : "Never"),
  ];
}
