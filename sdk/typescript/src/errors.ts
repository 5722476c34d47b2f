import type { components } from "./schema.js";

type Detail = components["schemas"]["ErrorDetail"];

/** A call failed. A command that fails is a normal result instead. */
export class FirecellError extends Error {
  override readonly name = "FirecellError";
  /** Whose fault it was, such as `policy_denied` or `not_found`. */
  readonly code: Detail["code"];
  /** For some errors a finer cause, such as `no_such_file` or `is_directory`. */
  readonly reason: NonNullable<Detail["reason"]> | undefined;

  constructor({ code, message, reason }: Detail, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
    this.reason = reason ?? undefined;
  }
}

export function failure(code: Detail["code"], message: string, cause?: unknown): FirecellError {
  return new FirecellError({ code, message, reason: null }, cause ? { cause } : undefined);
}
