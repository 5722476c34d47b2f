/// <reference lib="esnext.disposable" preserve="true" />

export { FirecellError } from "./errors.js";
export { Firecell } from "./firecell.js";
export type { Input, Job, OnOutput, Output, RunResult } from "./job.js";
export type { Command, Machine, RunOptions, StartOptions } from "./machine.js";
export type { Options, Schemas } from "./transport.js";
