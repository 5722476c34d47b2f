import { randomUUID } from "node:crypto";

import { failure } from "./errors.js";
import { type Callbacks, type Input, Job, Kept, type RunResult, unlessGone } from "./job.js";
import type { paths } from "./schema.js";
import type {
  Abortable,
  Arguments,
  Bytes,
  Method,
  Options,
  Schemas,
  Transport,
} from "./transport.js";

/** A string for bash, or a program and its arguments. */
export type Command = string | readonly string[];
type Ours = "command" | "argv" | "wait_s" | "reader" | "request_id";
export type StartOptions = Options<"start_job", Ours>;
export type RunOptions = Callbacks & { stdin?: Input | undefined } & Omit<
    StartOptions,
    "stdin" | "open_stdin" | "unread"
  >;

const MACHINE = "/v1/machines/{machine}";
// Enough for a quick command to need one call. That call is never aborted, since only its answer
// has the name by which to kill the job.
const FIRST_WAIT_S = 1;
// A guest chooses how long a listing is.
const MAX_PAGES = 200;

/** One machine. `await using` destroys it. */
export class Machine implements AsyncDisposable {
  readonly name: string;
  readonly #transport: Transport;
  readonly #which: { machine: string };

  /** Get one from Firecell, or by forking. */
  constructor(transport: Transport, name: string) {
    this.name = name;
    this.#transport = transport;
    this.#which = { machine: name };
  }

  /** Run a bash command for a model: its text is sanitized and cut. Aborting kills it. */
  async exec(command: string, { signal, ...rest }: Options<"exec", Ours | "interactive"> = {}) {
    signal?.throwIfAborted();
    const given = { ...rest, command, wait_s: FIRST_WAIT_S };
    return this.#follow(await this.#call("post", `${MACHINE}/exec`, given), signal);
  }

  /** As `exec`, for a cell in a context that keeps its state. Aborting interrupts it. */
  async runCode(code: string, { signal, ...rest }: Options<"run_code", Ours | "code"> = {}) {
    signal?.throwIfAborted();
    const given = { ...rest, code, wait_s: FIRST_WAIT_S };
    return this.#follow(await this.#call("post", `${MACHINE}/code`, given), signal);
  }

  /** Run a command to its end, for a program: bytes go in and out whole. Aborting kills it. */
  async run(command: Command, options: RunOptions = {}): Promise<RunResult> {
    const { signal, stdin, on_stdout, on_stderr, ...rest } = options;
    const open_stdin = stdin !== undefined;
    const start = { ...rest, signal, open_stdin, unread: "hang_up" as const };
    const job = await this.#start(command, start, randomUUID(), open_stdin ? 0 : FIRST_WAIT_S);
    const over = new AbortController();
    const either = AbortSignal.any([over.signal, ...(signal ? [signal] : [])]);
    if (open_stdin)
      job.write(stdin, { close: true, signal: either }).catch((error) => over.abort(error));
    try {
      return await job.wait({ on_stdout, on_stderr, signal: either });
    } catch (error) {
      await job.kill().catch(() => {}); // With no reader, it is then hung up on.
      throw error;
    } finally {
      over.abort();
    }
  }

  /** Start a job that outlives this program, with its input open. */
  start(command: Command, options: StartOptions = {}): Promise<Job> {
    return this.#start(command, { open_stdin: true, ...options });
  }

  /** A job that is running or has ended, whoever started it. */
  job(name: string): Job {
    return new Job(this.#transport, { ...this.#which, job: name });
  }

  /** Those that are running. */
  async jobs(options?: Abortable): Promise<Schemas["ListedJob"][]> {
    return (await this.#call("get", `${MACHINE}/jobs`, { ...options })).jobs;
  }

  /** A file's exact bytes. */
  async read(path: string, options?: Options<"download_file", "path">): Promise<Buffer> {
    const kept = new Kept();
    for await (const data of this.download(path, options)) kept.add(data);
    return kept.bytes();
  }

  /** As `read`, piece by piece. */
  async *download(path: string, { signal, ...rest }: Options<"download_file", "path"> = {}) {
    const given = { ...rest, ...this.#which, path };
    try {
      const response = await this.#transport.send("get", `${MACHINE}/file`, given, { signal });
      yield* response.body as AsyncIterable<Uint8Array>;
    } catch (error) {
      throw this.#transport.explain(error, signal);
    }
  }

  /** Make or replace a file, all at once, with any missing parents. Text goes as UTF-8. */
  async write(path: string, data: string | Bytes, options?: Options<"upload_file", "path">) {
    const bytes = typeof data === "string" ? Buffer.from(data) : data;
    await this.#call("put", `${MACHINE}/file`, { ...options, path }, bytes);
  }

  /** Names in the result are a guest's own, and are not sanitized. */
  async stat(path: string, options?: Options<"stat_file", "path">): Promise<Schemas["FileInfo"]> {
    return (await this.#call("get", `${MACHINE}/path`, { ...options, path })).entry;
  }

  /** All that is in a directory, by name, down to `depth`. */
  async list(path: string, options?: Options<"list_directory", "path" | "offset" | "limit">) {
    const entries: Schemas["FileInfo"][] = [];
    for (let pages = 0, offset = 0; pages < MAX_PAGES; pages++) {
      const page = await this.#call("get", `${MACHINE}/directory`, { ...options, path, offset });
      entries.push(...page.entries);
      if (page.next_offset === null) return entries;
      offset = page.next_offset;
    }
    throw failure("limit_reached", `There are over ${entries.length} entries. List less at once.`);
  }

  /** With any missing parents. One that exists is no error. */
  async mkdir(path: string, options?: Options<"make_directory", "path">): Promise<void> {
    await this.#call("put", `${MACHINE}/directory`, { ...options, path });
  }

  async move(
    source: string,
    destination: string,
    options?: Options<"move_path", "source" | "destination">,
  ): Promise<void> {
    await this.#call("post", `${MACHINE}/move`, { ...options, source, destination });
  }

  async remove(path: string, options?: Options<"remove_path", "path">): Promise<void> {
    await this.#call("delete", `${MACHINE}/path`, { ...options, path });
  }

  /** A live copy, with its files, memory and processes. */
  async fork(options?: Options<"fork_before_risky_op", "count">): Promise<Machine> {
    const { machines } = await this.#call("post", `${MACHINE}/forks`, { ...options });
    return new Machine(this.#transport, machines[0]!);
  }

  /** Save a state to which `restore` can go back. */
  async checkpoint(name: string, options?: Abortable): Promise<void> {
    await this.#call("post", `${MACHINE}/checkpoints`, { ...options, name });
  }

  async restore(name: string, options?: Abortable): Promise<void> {
    await this.#call("post", `${MACHINE}/checkpoints/{name}/restore`, { ...options, name });
  }

  async deleteCheckpoint(name: string, options?: Abortable): Promise<void> {
    await this.#call("delete", `${MACHINE}/checkpoints/{name}`, { ...options, name });
  }

  /** The files that have changed `since` a checkpoint, or since its birth. `path` gives a patch. */
  diff(options?: Options<"diff_machine">): Promise<Schemas["Diff"]> {
    return this.#call("get", `${MACHINE}/diff`, { ...options });
  }

  /** Save it as a starting point, for `from_snapshot`, that outlives it. */
  async saveSnapshot(name: string, options?: Abortable): Promise<void> {
    await this.#call("post", `${MACHINE}/snapshots`, { ...options, name });
  }

  /** Replace the list of what it may reach. An empty one cuts everything. */
  async setEgress(allow: readonly string[], options?: Abortable): Promise<void> {
    await this.#call("put", `${MACHINE}/egress`, { ...options, allow: [...allow] });
  }

  /** Get a URL for one of its ports, or `close` that. */
  expose(port: number, options?: Options<"expose_port", "port">): Promise<Schemas["PortResult"]> {
    return this.#call("post", `${MACHINE}/ports`, { ...options, port });
  }

  /** Until its next use. */
  async suspend(options?: Options<"suspend_machine">): Promise<void> {
    await this.#call("post", `${MACHINE}/suspend`, { ...options });
  }

  /** Have it expire this long from now. */
  async extend(lifetime_s: number, options?: Abortable): Promise<void> {
    await this.#call("post", `${MACHINE}/extend`, { ...options, lifetime_s });
  }

  info(options?: Abortable): Promise<Schemas["ListedMachine"]> {
    return this.#call("get", MACHINE, { ...options });
  }

  /** Destroy it, and give its name and exposed URLs to a fork of it, for which this then stands. */
  async replaceWith(fork: Machine, options?: Abortable): Promise<void> {
    await this.#call("delete", MACHINE, { ...options, replace_with: fork.name });
  }

  /** A machine that has gone already is no error. */
  async destroy(options?: Abortable): Promise<void> {
    await this.#call("delete", MACHINE, { ...options }).catch(unlessGone);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.destroy();
  }

  #call<Path extends keyof paths, Verb extends Method>(
    method: Verb,
    path: Path,
    { signal, ...rest }: Abortable & Omit<Arguments<paths[Path][Verb]>, "machine">,
    bytes?: Bytes,
  ) {
    const given = { ...rest, ...this.#which } as Arguments<paths[Path][Verb]>;
    return this.#transport.call(method, path, given, { signal }, bytes);
  }

  async #start(
    command: Command,
    { signal, ...rest }: StartOptions,
    reader?: string,
    wait_s = 0,
  ): Promise<Job> {
    signal?.throwIfAborted();
    const what = typeof command === "string" ? { command } : { argv: [...command] };
    const given = { ...rest, ...what, reader, wait_s };
    const first = await this.#call("post", `${MACHINE}/jobs`, given);
    const job = new Job(this.#transport, { ...this.#which, job: first.job }, first, reader);
    if (signal?.aborted) await job.kill();
    signal?.throwIfAborted();
    return job;
  }

  /** Only aborting kills the job. After any error it is left to its own `timeout_s`. */
  async #follow(
    result: Schemas["JobResult"],
    signal: AbortSignal | undefined,
  ): Promise<Schemas["JobResult"]> {
    const { job } = result;
    // Some notes are given only once.
    const notes = new Set(result.notes);
    try {
      while (result.status === "running") {
        result = await this.#call("get", `${MACHINE}/jobs/{job}`, { job, signal });
        for (const note of result.notes) notes.add(note);
      }
    } catch (error) {
      if (signal?.aborted) await this.job(job).kill().catch(unlessGone);
      throw error;
    }
    return { ...result, notes: [...notes] };
  }
}
