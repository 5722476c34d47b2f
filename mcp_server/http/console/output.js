// One job's output, which is read when it is opened and followed while more may come.

import { draw, element } from "./elements.js";
import { askAbout } from "./server.js";

const FOLLOW_MS = 1000;
const NEAR_END_PX = 24;

export class Output {
  #printed = Object.assign(element("pre", "printed"), { tabIndex: 0, hidden: true });
  #notes = element("p", "quiet small");
  #asLog = Object.assign(element("input"), { type: "checkbox" });
  #choice = element("label", "quiet small", this.#asLog, "Show every line that was drawn");
  #summary = element("summary", "", "Output");
  #seenBytes;
  #isLive = true;
  #reads = 0;
  #timer;

  element = element("details", "output", this.#summary, this.#printed, this.#notes, this.#choice);

  // `machineNow` gives its machine, whose name can change.
  constructor(machineNow, job) {
    this.#choice.hidden = true;
    this.read = () => this.#read(machineNow(), job);
    this.element.ontoggle = this.#asLog.onchange = () => {
      this.#seenBytes = undefined;
      this.read();
    };
  }

  async #read(machine, job) {
    clearTimeout(this.#timer);
    const mine = ++this.#reads;
    if (!machine || !this.element.open || !this.element.isConnected) return;
    if (!document.hidden) {
      const query = { seen_bytes: this.#seenBytes, as_log: this.#asLog.checked };
      const answer = await askAbout(machine, `/jobs/${job}/output`, { query }).catch((error) => error);
      if (mine !== this.#reads) return;
      if (answer instanceof Error) this.#fail(answer);
      else this.#show(answer);
    }
    if (this.#isLive) this.#timer = setTimeout(this.read, FOLLOW_MS);
  }

  #fail({ status, message }) {
    this.#isLive = status !== 404;
    this.#notes.textContent = this.#isLive ? message : "Its output is not kept.";
  }

  #show({ stdout, stderr, notes, is_live, has_terminal, size_bytes }) {
    const printed = this.#printed;
    this.#isLive = is_live;
    if (stdout !== null) {
      const isAtEnd = printed.scrollHeight - printed.scrollTop - printed.clientHeight < NEAR_END_PX;
      const gap = stdout && stderr && !stdout.endsWith("\n") && "\n";
      draw(printed, [stdout, stderr], () => [stdout, gap, element("span", "stderr", stderr)]);
      printed.hidden = !stdout && !stderr;
      printed.classList.toggle("screen", has_terminal && !this.#asLog.checked);
      if (isAtEnd) printed.scrollTop = printed.scrollHeight;
      this.#seenBytes = size_bytes;
    }
    const nothing = is_live ? "It has printed nothing yet." : "It printed nothing.";
    this.#notes.textContent = notes.join(" ") || (printed.hidden ? nothing : "");
    this.#choice.hidden = !has_terminal;
  }
}
