// The audit records that have been read, of one machine or of one that it was forked from.

import { askAbout } from "./server.js";

// Beyond what has been asked for with `readBack`.
const MAX_RECORDS = 2000;

export class History {
  records = null;
  hasEarlier = false;
  #readAt = 0;
  #most = MAX_RECORDS;

  constructor(ancestor) {
    this.ancestor = ancestor;
  }

  async readOn(machine) {
    const after = this.records?.at(-1)?.hash;
    const more = await this.#read(machine, { after, read_at: this.#readAt });
    if (after !== this.records?.at(-1)?.hash) return; // Another read was quicker.
    // If more is new than one answer holds, what is known no longer joins on to it.
    const records = [...(more.has_earlier ? [] : (this.records ?? [])), ...more.records];
    this.hasEarlier ||= more.has_earlier || records.length > this.#most;
    this.records = records.slice(-this.#most);
    this.#readAt = more.read_at;
  }

  async readBack(machine) {
    const [first] = this.records;
    const more = await this.#read(machine, { before: first.hash, before_time: first.time });
    if (first !== this.records[0]) return;
    this.records = [...more.records, ...this.records];
    this.hasEarlier = more.has_earlier;
    this.#most += more.records.length;
  }

  #read(machine, query) {
    return askAbout(machine, "/timeline", { query: { ...query, ancestor: this.ancestor } });
  }
}
