// The diff of a machine's work: its changed files, each of which opens to its patch.

import { element } from "./elements.js";
import { askAbout } from "./server.js";

export const COPY_IN = "copy_in";
const SIGNS = { added: "+", modified: "~", deleted: "\u2212" };
const LINE_TONES = { "+": "added", "-": "deleted", "@": "info" };
// How a directory that stands for many files is listed.
const FOLDED = /\/ \(\d+ files\)$/;

export const changedFiles = (files) =>
  Object.keys(SIGNS).flatMap((kind) => (files[kind] ?? []).map((path) => ({ kind, path })));

export const fileLabel = ({ kind, path }) => [
  Object.assign(element("span", `sign ${kind}`, SIGNS[kind]), { title: kind }),
  element("code", "", path),
];

export const remark = (text) => element("p", "quiet", text);

// Resolves to the elements that show the changes in `path`, or in all of the machine.
export async function changes(machine, since, path) {
  const query = { since: since || null, path: path?.replace(FOLDED, "") };
  const { files, patch, notes } = await askAbout(machine, "/diff", { query, isSlow: true });
  if (path && !FOLDED.test(path)) {
    const lines = patch && element("pre", "printed", patch.trimEnd().split("\n").map(patchLine));
    return [lines || remark("There is no text to show."), ...notes.map(remark)];
  }
  const listed = changedFiles(files).map((each) => file(machine, since, each));
  return [...(listed.length ? listed : [remark("No file has changed.")]), ...notes.map(remark)];
}

function file(machine, since, changed) {
  const inside = element("div", "", remark("Comparing\u2026"));
  const details = element("details", "", element("summary", "", fileLabel(changed)), inside);
  details.ontoggle = async () => {
    if (!details.open) return;
    const shown = await changes(machine, since, changed.path).catch((error) => [remark(error.message)]);
    inside.replaceChildren(...shown);
  };
  return details;
}

function patchLine(line) {
  const tone = /^(---|\+\+\+) /.test(line) ? "quiet" : LINE_TONES[line[0]];
  return element("span", tone, line || " ");
}
