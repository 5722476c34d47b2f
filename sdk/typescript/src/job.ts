// A job as a program sees it: exact bytes, as they flow.

import { randomUUID } from "node:crypto";

import { failure, FirecellError } from "./errors.js";
import type { operations } from "./schema.js";
import type { Abortable, Arguments, Schemas, Transport } from "./transport.js";

type Signal = Arguments<operations["signal_job"]>["signal"];
export type Input = string | Uint8Array | Iterable<Uint8Array> | AsyncIterable<Uint8Array>;
/** If it returns a promise, the job waits for that. */
export type OnOutput = (data: Buffer) => unknown;
/** What a job has printed since the last. It is a guest's own, and is not sanitized. */
export interface Output {
  stdout: Buffer;
  stderr: Buffer;
}
/** A stream that went to a callback is empty here. */
export type RunResult = Schemas["JobEnding"] & Output & { notes: string[]; ok: boolean };
export interface ReadOptions extends Abortable {
  /** Go on past output that was dropped while nobody read, instead of throwing. */
  skip_gaps?: boolean;
}
export interface Callbacks {
  on_stdout?: OnOutput | undefined;
  on_stderr?: OnOutput | undefined;
}

// A guest chooses how much it sends.
const MAX_KEPT_BYTES = 256 * 1024 * 1024;
const MAX_INPUT_BYTES = 256 * 1024;
// The server forgets a reader that says nothing for two minutes.
const HEARTBEAT_MS = 30_000;
const LEAVE_TIMEOUT_MS = 5_000;

/** Gathers bytes in memory, up to a limit. */
export class Kept {
  readonly #parts: Uint8Array[] = [];
  #sizeBytes = 0;

  add = (data: Uint8Array): void => {
    if ((this.#sizeBytes += data.length) > MAX_KEPT_BYTES) {
      throw failure("limit_reached", `It is over ${MAX_KEPT_BYTES} bytes. Stream it instead.`);
    }
    this.#parts.push(data);
  };

  bytes(): Buffer {
    return Buffer.concat(this.#parts);
  }
}

/** A reader and writer of a job, with its own place in the output. `await using` kills the job. */
export class Job implements AsyncDisposable {
  readonly name: string;
  readonly #transport: Transport;
  readonly #which: { machine: string; job: string };
  readonly #id: string;
  readonly #kept = { stdout: new Kept(), stderr: new Kept() };
  #first: Schemas["JobOutput"] | undefined;
  #last: Schemas["JobOutput"] | undefined;
  #place = { writer: randomUUID(), offset: 0 };
  #writes: Promise<unknown> = Promise.resolve();

  /** Get one from a machine's `start` or `job`. */
  constructor(
    transport: Transport,
    which: { machine: string; job: string },
    first?: Schemas["JobOutput"],
    reader: string = randomUUID(),
  ) {
    this.name = which.job;
    this.#transport = transport;
    this.#which = which;
    this.#first = first;
    this.#id = reader;
  }

  /** The unread output. The job waits for a slow loop, and outlives one that breaks off. */
  async *stream({ signal, skip_gaps }: ReadOptions = {}): AsyncGenerator<Output, void, undefined> {
    const heartbeat = setInterval(() => void this.#tend(false), HEARTBEAT_MS).unref();
    try {
      while (!this.#last?.end) {
        const chunk = this.#first ?? (await this.#read(signal));
        if (chunk.missed_bytes && !skip_gaps) {
          throw failure(
            "not_found",
            `${chunk.missed_bytes} bytes of the output of \`${this.name}\` were dropped while nobody read. ` +
              'Pass `skip_gaps: true`, or start the job with `unread: "wait"`.',
          );
        }
        [this.#first, this.#last] = [undefined, chunk];
        if (!chunk.stdout && !chunk.stderr) continue;
        yield {
          stdout: Buffer.from(chunk.stdout, "base64"),
          stderr: Buffer.from(chunk.stderr, "base64"),
        };
      }
    } finally {
      clearInterval(heartbeat);
      if (!this.#last?.end) await this.#tend(true);
    }
  }

  /** Until it ends, with the output that has yet to be read. Aborting leaves it running. */
  async wait({
    on_stdout,
    on_stderr,
    ...options
  }: ReadOptions & Callbacks = {}): Promise<RunResult> {
    const kept = this.#kept;
    for await (const { stdout, stderr } of this.stream(options)) {
      if (stdout.length) await (on_stdout ?? kept.stdout.add)(stdout);
      if (stderr.length) await (on_stderr ?? kept.stderr.add)(stderr);
    }
    const { end, notes } = this.#last!;
    const ok = end!.status === "exited" && end!.exit_code === 0;
    return { ...end!, stdout: kept.stdout.bytes(), stderr: kept.stderr.bytes(), notes, ok };
  }

  /** Send input, as fast as the job reads it. Resolves to false if the job took no more. */
  write(
    data: Input,
    { close = false, signal }: Abortable & { close?: boolean } = {},
  ): Promise<boolean> {
    // In order, even if the caller does not wait for each.
    const written = this.#writes.then(() => this.#write(data, close, signal));
    // It is unknown how much of a failed write arrived, so the next counts afresh.
    this.#writes = written.catch(() => (this.#place = { writer: randomUUID(), offset: 0 }));
    return written;
  }

  /** End its input. In a terminal, this is Ctrl-D. */
  async closeStdin(options: Abortable = {}): Promise<void> {
    await this.write([], { ...options, close: true });
  }

  /** Signal it and its children, without waiting for what follows. */
  async signal(name: Signal, options?: Abortable): Promise<void> {
    const path = "/v1/machines/{machine}/jobs/{job}/signal";
    await this.#transport.call("post", path, { ...this.#which, signal: name }, options);
  }

  /** End it and all its children. */
  kill(options?: Abortable): Promise<void> {
    return this.signal("KILL", options);
  }

  /** Give its terminal a new size. */
  async resize(rows: number, columns: number, options?: Abortable): Promise<void> {
    const path = "/v1/machines/{machine}/jobs/{job}";
    await this.#transport.call("patch", path, { ...this.#which, size: [rows, columns] }, options);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (!this.#last?.end) await this.kill().catch(unlessGone);
  }

  #read(signal: AbortSignal | undefined): Promise<Schemas["JobOutput"]> {
    const given = {
      ...this.#which,
      reader: this.#id,
      stdout_offset: this.#last?.next_stdout_offset,
      stderr_offset: this.#last?.next_stderr_offset,
    };
    return this.#transport.call("get", "/v1/machines/{machine}/jobs/{job}/output", given, {
      signal,
    });
  }

  /** If this fails, the next read reports the fault, or the server forgets the reader in time. */
  async #tend(leave: boolean): Promise<void> {
    const given = { ...this.#which, reader: this.#id, leave };
    const signal = AbortSignal.timeout(LEAVE_TIMEOUT_MS);
    await this.#transport
      .call("patch", "/v1/machines/{machine}/jobs/{job}", given, { signal })
      .catch(() => {});
  }

  async #write(data: Input, close: boolean, signal: AbortSignal | undefined): Promise<boolean> {
    const path = "/v1/machines/{machine}/jobs/{job}/input";
    const send = async (piece: Uint8Array, close = false): Promise<boolean> => {
      const given = { ...this.#which, ...this.#place, close };
      this.#place.offset += piece.length;
      for (;;) {
        const { ready, open } = await this.#transport.call("post", path, given, { signal }, piece);
        if (ready) return open;
      }
    };
    const whole = typeof data === "string" ? Buffer.from(data) : data;
    for await (const part of whole instanceof Uint8Array ? [whole] : whole) {
      for (let at = 0; at < part.length; at += MAX_INPUT_BYTES) {
        if (!(await send(part.subarray(at, at + MAX_INPUT_BYTES)))) return false;
      }
    }
    if (close) await send(new Uint8Array(), true);
    return true;
  }
}

export function unlessGone(error: unknown): void {
  if (!(error instanceof FirecellError && error.code === "not_found")) throw error;
}
