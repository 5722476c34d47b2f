// The pane with one machine: its facts, jobs, timeline, changes and checkpoints, and their buttons.

import { changes, COPY_IN, remark } from "./changes.js";
import { button, byId, draw, drawList, element, link, mark } from "./elements.js";
import { History } from "./history.js";
import { facts, marks } from "./machines.js";
import { Output } from "./output.js";
import { askAbout } from "./server.js";
import { timeline } from "./timeline.js";

const TABS = ["timeline", "changes", "checkpoints"];
const CHANGING = ["suspend_machine", "send_to_job", "restore_checkpoint", "destroy_machine"];
const CLOSED =
  "This token cannot look inside a service or a run, since an agent could hold it. " +
  "Sign in with one from firecell token create TENANT --console.";
const PAUSED = "Paused by a person. Its agent's calls are refused until it is resumed";

const may = ({ tools }, tool) => tools === null || tools.includes(tool);
export const isViewOnly = (overview) => !CHANGING.some((tool) => may(overview, tool));

export function clearPane() {
  for (const id of ["name", "marks", "notes", "facts", "since"]) draw(byId(id), undefined, () => []);
  for (const id of ["jobs", "timeline", "changes", "checkpoints"]) byId(id).replaceChildren();
}

// It stands for one machine, or with `ancestor` for a destroyed one that this was forked from.
export class Pane {
  #outputs = new Map();
  #tab = "timeline";
  #comparisons = 0;
  #isActing = false;
  #isClosed = false;

  // `report` takes what an action has to say, or its error, and brings the page up to date.
  constructor(ancestor, report) {
    this.history = new History(ancestor);
    this.report = report;
  }

  close() {
    this.#isClosed = true;
  }

  show(overview = this.overview, machine = this.machine) {
    if (this.#isClosed) return;
    Object.assign(this, { overview, machine });
    const isWhole = Boolean(machine.machine_id) && !this.history.ancestor;
    for (const id of ["actions", "facts", "tabs"]) byId(id).hidden = !isWhole;
    byId("running").hidden = !isWhole || !machine.jobs.length;
    byId("tab-changes").hidden = !may(overview, "diff_machine");
    for (const tab of TABS) {
      byId(`view-${tab}`).hidden = tab !== this.#tab || !machine.machine_id;
      byId(`tab-${tab}`).ariaPressed = String(tab === this.#tab);
      byId(`tab-${tab}`).onclick = () => this.#openTab(tab);
    }
    if (this.history.ancestor) {
      const back = ["This is its history. Back to its fork ", link(machine.machine_id, "", machine.machine), "."];
      this.#showHead(machine.parent, [mark("destroyed", "bad")], [back]);
    } else {
      this.#showHead(machine.machine, marks(machine), isWhole ? this.#notes() : [CLOSED]);
    }
    if (isWhole) {
      const parent = overview.machines.find((each) => each.machine_id === machine.parent_id);
      draw(byId("facts"), [machine, parent?.machine], () => facts(machine, parent));
      this.#showActions();
      this.#showJobs();
      this.#showCheckpoints();
    }
    this.#showTimeline(isWhole);
  }

  #notes() {
    const { notes, pause_rank } = this.machine;
    const who = pause_rank > this.overview.rank ? ", which this token cannot do." : ".";
    return notes.map((note) => (note.startsWith("A person has paused") ? PAUSED + who : note));
  }

  #showHead(name, itsMarks, notes) {
    draw(byId("name"), name, () => [name]);
    draw(byId("marks"), itsMarks.map((each) => each.textContent), () => itsMarks);
    draw(byId("notes"), notes, () => notes.map((note) => element("p", "", note)));
  }

  #showActions() {
    const { state, pause_rank, machine: name } = this.machine;
    const isAsleep = ["paused", "hibernated", "stopped"].includes(state);
    const suspend = (id, applies, path, body) =>
      this.#offer(byId(id), "suspend_machine", applies, () => this.#act("POST", path, body));
    suspend("pause", !pause_rank && state !== "unreachable", "/pause");
    suspend("resume", isAsleep, "/resume");
    suspend("hibernate", ["running", "paused"].includes(state), "/suspend", { hibernate: true });
    byId("resume").classList.toggle("primary", pause_rank > 0);
    this.#offer(byId("destroy"), "destroy_machine", true, () =>
      this.#confirm("Destroy", `Destroy ${name}, with its processes and files?`, "DELETE", ""),
    );
  }

  // A button that was `disabled` would lose the focus.
  #offer(made, tool, applies, action) {
    const isOff = !applies || this.#isActing || this.machine.pause_rank > this.overview.rank;
    const onclick = isOff ? null : action;
    return Object.assign(made, { hidden: !may(this.overview, tool), ariaDisabled: String(isOff), onclick });
  }

  #showJobs() {
    const { jobs, pause_rank } = this.machine;
    const items = jobs.toReversed().map(({ job, command, left_running }, index) => {
      const isNew = !this.#outputs.has(job);
      const output = this.#outputOf(job);
      if (output && isNew && index === 0 && !left_running) output.open = true;
      const stop = () =>
        this.#confirm("Stop", `Stop ${command} and all that it has started?`, "POST", `/jobs/${job}/stop`);
      const children = () => {
        const left = left_running && element("div", "line", mark("ended, and left processes running"));
        const made = this.#offer(button("Stop", null, "danger"), "send_to_job", true, stop);
        const row = element("div", "row", element("pre", "command", command), made);
        return [element("div", "entry", row, left, output)];
      };
      return [job, [left_running, pause_rank, this.#isActing], children];
    });
    drawList(byId("jobs"), items);
  }

  #outputOf(job) {
    if (!may(this.overview, "read_job")) return null;
    if (!this.#outputs.has(job)) this.#outputs.set(job, new Output(() => this.machine, job));
    return this.#outputs.get(job).element;
  }

  #showTimeline(isWhole) {
    const { records, hasEarlier } = this.history;
    const running = isWhole ? this.machine.jobs.map((each) => each.job) : [];
    const outputOf = (job) => isWhole && this.#outputOf(job);
    drawList(byId("timeline"), records ? timeline(records, running, outputOf) : []);
    byId("earlier").hidden = !hasEarlier;
    byId("earlier").onclick = () => this.history.readBack(this.machine).then(() => this.show(), this.report);
  }

  #showCheckpoints() {
    const { checkpoints, pause_rank, machine } = this.machine;
    const items = checkpoints.toReversed().map((name) => {
      const question = `Put ${machine} back to ${name}? All that it has done since is lost.`;
      const restore = () => this.#confirm("Restore", question, "POST", `/checkpoints/${name}/restore`);
      const children = () => {
        const made = this.#offer(button("Restore"), "restore_checkpoint", !pause_rank, restore);
        made.title = pause_rank ? "Resume the machine first" : "";
        return [element("div", "row", element("strong", "", name), made)];
      };
      return [name, [machine, pause_rank, this.#isActing], children];
    });
    drawList(byId("checkpoints"), items.length ? items : [["", null, () => [remark("It has none.")]]]);
    const moments = [[COPY_IN, "files were copied in"], ["", "it was made"]];
    moments.push(...checkpoints.map((name) => [name, `checkpoint ${name}`]));
    const chosen = byId("since").selectedOptions[0]?.value;
    draw(byId("since"), checkpoints, () =>
      moments.map(([value, text]) => new Option(text, value, false, value === chosen)),
    );
    byId("since").onchange = byId("compare").onclick = () => this.#compare();
  }

  #openTab(tab) {
    this.#tab = tab;
    this.show();
    if (tab === "changes") this.#compare();
  }

  async #compare() {
    const [mine, since] = [++this.#comparisons, byId("since").value];
    byId("changes").replaceChildren(remark("Comparing\u2026"));
    const shown = await changes(this.machine, since).catch((error) => error);
    if (this.#isClosed || mine !== this.#comparisons) return;
    if (shown.status === 404 && since === COPY_IN) {
      byId("since").value = "";
      return this.#compare();
    }
    byId("changes").replaceChildren(...(shown instanceof Error ? [remark(shown.message)] : shown));
  }

  #confirm(verb, question, method, path) {
    byId("question").textContent = question;
    byId("really").textContent = verb;
    byId("keep").onclick = () => byId("confirm").close();
    byId("really").onclick = () => {
      byId("confirm").close();
      this.#act(method, path);
    };
    byId("confirm").showModal();
  }

  async #act(method, path, body) {
    this.#isActing = true;
    this.show();
    const answer = await askAbout(this.machine, path, { method, body }).catch((error) => error);
    if (answer.status === 404 && method === "DELETE") {
      answer.message = `${this.machine.machine} was already gone, so nothing was done.`;
    }
    this.#isActing = false;
    this.report(answer instanceof Error ? answer : { message: answer.notes.join(" "), status: 200 });
  }
}
