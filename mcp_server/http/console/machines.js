// The usage, the fork tree and one machine's facts.

import { counted, element, mark, term } from "./elements.js";

const STATE_TONES = { running: "good", failed: "bad", unreachable: "warn" };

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

export function marks(machine, isService = false) {
  const boundary = mark(machine.boundary, machine.boundary === "kvm" ? "" : "warn");
  if (machine.boundary !== "kvm") boundary.title = "Emulation is not a hardware boundary";
  const kind = mark(isService ? "service" : "isolated", isService ? "" : "info");
  kind.title = isService ? "Machines on its networks can reach it" : "No machine can reach it";
  return [mark(machine.state, STATE_TONES[machine.state]), boundary, kind];
}

export function forkTree({ machines, services }, selected) {
  if (!machines.length && !services.length) {
    return [element("p", "quiet", "None yet. An agent makes one with create_isolated_machine.")];
  }
  const forks = Map.groupBy(machines, (machine) => machine.ancestor_id);
  const branch = (id) =>
    forks.has(id) &&
    element(
      "ul",
      "",
      forks.get(id).map((each) => element("li", "", row(each, selected), branch(each.machine_id))),
    );
  const service = (each) => element("li", "", element("div", "machine", label(each, true)));
  return [branch(null), services.length > 0 && element("ul", "", services.map(service))];
}

const label = (machine, isService) => [
  element("strong", "", machine.machine),
  element("span", "marks", marks(machine, isService)),
];

function row(machine, selected) {
  const link = element("a", "machine", label(machine, false));
  link.href = `#${encodeURIComponent(machine.machine_id)}`;
  if (machine === selected) link.ariaCurrent = "true";
  return link;
}

export function facts(machine) {
  const listed = (name, values) => values.length > 0 && term(name, values.join(", "));
  const time = (text) =>
    new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const { vcpus, memory_mib, disk_gib } = machine;
  return [
    term("Size", `${counted(vcpus, "vCPU")}, ${memory_mib} MiB, ${disk_gib} GiB`),
    term("Egress", machine.egress.join(", ") || "none"),
    listed("Networks", machine.networks),
    listed("Exposed ports", Object.keys(machine.ports)),
    listed("Checkpoints", machine.checkpoints),
    machine.parent && term("Forked from", machine.parent),
    term("Expires", machine.expires_at ? time(machine.expires_at) : "Never"),
    ...machine.notes.map((note) => term("Note", note)),
  ];
}
