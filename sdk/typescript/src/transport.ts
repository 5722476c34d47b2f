// Calling a REST route. Each path, argument and result is checked against the OpenAPI document.

import { setTimeout as sleep } from "node:timers/promises";

import { failure, FirecellError } from "./errors.js";
import type { components, operations, paths } from "./schema.js";

export type Schemas = components["schemas"];
export interface Abortable {
  signal?: AbortSignal | undefined;
}
/** The arguments of an operation, less those that the method has been given in another way. */
export type Options<Name extends keyof operations, Given extends string = never> = Abortable &
  Omit<Arguments<operations[Name]>, "machine" | Given>;
export type Bytes = Uint8Array | Blob | ReadableStream<Uint8Array>;

export type Method = "get" | "post" | "put" | "patch" | "delete";
type Json<Content> = Content extends { content: { "application/json": infer Body } } ? Body : {};
type OrNothing<Part> = [NonNullable<Part>] extends [never] ? {} : NonNullable<Part>;
export type Arguments<Operation> = Operation extends {
  parameters: { path?: infer Path; query?: infer Query };
  requestBody?: infer Body;
}
  ? OrNothing<Path> & OrNothing<Query> & Json<OrNothing<Body>>
  : never;
type Answer<Operation> = Operation extends { responses: infer Responses }
  ? Json<Responses[Exclude<keyof Responses, "default">]>
  : never;

// How long a call waits in all for a tenant's rate limit to let it in.
const MAX_THROTTLED_MS = 60_000;
// A large fork or a tenant's first boot can be silent for minutes.
const ANSWER_TIMEOUT_MS = 600_000;
const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;

export class Transport {
  readonly #origin: string;
  readonly #headers: Record<string, string>;

  constructor(url: string, token: string | undefined) {
    const parsed = URL.canParse(url) ? new URL(url) : undefined;
    const isSafe =
      parsed?.protocol === "https:" ||
      (parsed?.protocol === "http:" && LOOPBACK.test(parsed.hostname));
    if (!isSafe || parsed.href !== `${parsed.origin}/`) {
      throw failure(
        "invalid_argument",
        "`url` must be like https://firecell.example.com, with no path. Plain http:// is only for loopback.",
      );
    }
    // fetch would quote a bad header in its error, and so put the token in a log.
    if (token !== undefined && !/^[!-~]+$/.test(token.trim())) {
      throw failure("invalid_argument", "`token` is empty, or is not a token.");
    }
    this.#origin = parsed.origin;
    this.#headers = token === undefined ? {} : { Authorization: `Bearer ${token.trim()}` };
  }

  /** With `bytes` as the body, the arguments go in the query. */
  async call<Path extends keyof paths, Verb extends Method>(
    method: Verb,
    path: Path,
    given: Arguments<paths[Path][Verb]>,
    { signal }: Abortable = {},
    bytes?: Bytes,
  ): Promise<Answer<paths[Path][Verb]>> {
    // An upload takes as long as its source does.
    const deadline = bytes ? [] : [AbortSignal.timeout(ANSWER_TIMEOUT_MS)];
    const either = AbortSignal.any([...deadline, ...(signal ? [signal] : [])]);
    try {
      const response = await this.send(method, path, given, { signal: either }, bytes);
      return (await response.json()) as Answer<paths[Path][Verb]>;
    } catch (error) {
      throw this.explain(error, signal);
    }
  }

  /** A successful response, whose body has yet to be read. */
  async send<Path extends keyof paths, Verb extends Method>(
    method: Verb,
    path: Path,
    given: Arguments<paths[Path][Verb]>,
    { signal }: Abortable,
    bytes?: Bytes,
  ): Promise<Response> {
    const rest: Record<string, unknown> = { ...(given as object) };
    const url = new URL(
      path.replace(/{(\w+)}/g, (_, name) => takeName(rest, name)),
      this.#origin,
    );
    const isJson = bytes === undefined && method !== "get" && method !== "delete";
    for (const [name, value] of isJson ? [] : Object.entries(rest)) {
      if (value === undefined || value === null) continue;
      url.searchParams.set(name, typeof value === "string" ? value : JSON.stringify(value));
    }
    const request: RequestInit = {
      method: method.toUpperCase(),
      headers: { ...this.#headers, ...(isJson && { "Content-Type": "application/json" }) },
      body: isJson ? JSON.stringify(rest) : bytes,
      duplex: "half",
      redirect: "error",
      signal,
    };
    for (let waitedMs = 0; ;) {
      const response = await fetch(url, request);
      if (response.ok) return response;
      const refusal = await this.#refusal(response);
      // The server sends this header only if it has done nothing. A stream cannot be sent twice.
      const waitMs =
        response.status === 429 ? Number(response.headers.get("Retry-After")) * 1000 : 0;
      waitedMs += waitMs;
      if (!(waitMs > 0) || waitedMs > MAX_THROTTLED_MS || bytes instanceof ReadableStream)
        throw refusal;
      await sleep(waitMs, undefined, { signal });
    }
  }

  /** What to throw for an error of `send`, or of reading its body. */
  explain(error: unknown, signal: AbortSignal | undefined): unknown {
    if (signal?.aborted) return signal.reason;
    if (error instanceof FirecellError) return error;
    const message = `The call to ${this.#origin} failed, and may or may not have taken effect.`;
    return failure("not_ready", `${message} Check the URL and the server.`, error);
  }

  async #refusal(response: Response): Promise<FirecellError> {
    const body = (await response.json().catch(() => null)) as Partial<Schemas["ErrorBody"]> | null;
    if (typeof body?.error?.code === "string") return new FirecellError(body.error);
    const message = `${this.#origin} gave status ${response.status}. Check the URL, and any proxy before it.`;
    return failure("not_ready", message);
  }
}

/** Checked rather than escaped, since a URL drops `..` however it is spelt. */
function takeName(given: Record<string, unknown>, key: string): string {
  const name = given[key];
  if (typeof name !== "string" || !/^[\w-]+$/.test(name)) {
    throw failure("invalid_argument", `\`${key}\` must be letters, digits and hyphens.`);
  }
  delete given[key];
  return name;
}
