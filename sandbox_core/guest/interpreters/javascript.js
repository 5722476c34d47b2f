// Runs cells as a browser's console does. V8's inspector has a mode for that, in which `await`
// works at the top level and a name can be declared again.
"use strict";

const fs = require("fs");
const inspector = require("inspector");
const net = require("net");
const readline = require("readline");
const util = require("util");
const vm = require("vm");
const { MessageChannel, Worker } = require("worker_threads");

// A cell may use these names for itself, as `function process(rows)` does.
const { Atomics, Buffer, Error, JSON, Object, String, process } = globalThis;

const [REQUESTS, REPLIES, RECEIPTS, INTERRUPTS] = [4, 5, 6, 7];
const MAX_ERROR_CHARS = 200000;
const PICTURES = { "image/png": "89504e470d0a1a0a", "image/jpeg": "ffd8ff" };
const IMPORT =
  /import\s*(?:([\w$\s,*{}]+?)\s*from\s*)?("[^"\n]+"|'[^'\n]+')(?:\s*with\s*({[^}]*}))?/y;

// The number of the running cell or 0, and how many interrupts this thread has taken.
const shared = new Int32Array(new SharedArrayBuffer(8));
let cell = null;

function writeAll(descriptor, data) {
  for (let at = 0; at < data.length; ) at += fs.writeSync(descriptor, data, at);
}

function send(kind, text) {
  writeAll(REPLIES, Buffer.from(`${kind}${text}\n`));
  if (kind === "D") fs.readSync(RECEIPTS, Buffer.alloc(1));
}

function cut(text) {
  const half = MAX_ERROR_CHARS / 2;
  return text.length <= 2 * half ? text : `${text.slice(0, half)}...${text.slice(-half)}`;
}

function formats(value) {
  const text = typeof value === "string" ? value : util.inspect(value, { depth: 4 });
  const data = { "text/plain": text };
  if (value instanceof Uint8Array) {
    const bytes = Buffer.from(value);
    for (const [type, start] of Object.entries(PICTURES)) {
      if (bytes.toString("hex", 0, 8).startsWith(start)) data[type] = bytes.toString("base64");
    }
  }
  return data;
}

function display(data, isResult) {
  if (!cell) return;
  if (data?.constructor?.name !== "Object") {
    throw new TypeError("A raw display must be an object, with a value for each media type.");
  }
  const event = (data) => JSON.stringify({ type: "display", data, is_result: isResult });
  const text = event(data);
  const size = Buffer.byteLength(text);
  const note = `(This takes ${size} bytes, too many to show. Write it to a file.)`;
  const plain = () => `${cut(String(data["text/plain"] || ""))}\n${note}`;
  send("D", size > cell.max_bytes ? event({ "text/plain": plain() }) : text);
}

function described(error) {
  try {
    return description(error);
  } catch {
    return { name: "Error", value: "What was thrown cannot be shown.", traceback: "" };
  }
}

function description(error) {
  if (!(error instanceof Error)) {
    const value = cut(formats(error)["text/plain"]);
    return { name: "Error", value, traceback: `Uncaught ${value}` };
  }
  // The frames below the cell's own are ours.
  const lines = String(error.stack).split("\n");
  const isOurs = (line) => /^\s+at /.test(line) && !/\bcell-\d+:/.test(line);
  while (isOurs(lines[lines.length - 1])) lines.pop();
  const traceback = cut(lines.join("\n"));
  return { name: String(error.name), value: cut(String(error.message)), traceback };
}

function finish(which, error) {
  if (cell !== which) return;
  for (const [name, value] of which.before) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
  cell = null;
  Atomics.store(shared, 0, 0);
  send("E", JSON.stringify(error));
}

function syntaxErrorIn(code) {
  try {
    new vm.Script(`async () => {\n${code}\n}`, { filename: "cell", lineOffset: -1 });
    return null;
  } catch (error) {
    return error;
  }
}

// A script cannot have `import` statements. V8 says where each is, so none in a string is touched.
function withoutImportStatements(code) {
  for (let error; /\bimport\b/.test(code) && (error = syntaxErrorIn(code)); ) {
    const place = /^cell:(\d+)\n.*\n(\s*)\^/.exec(error.stack);
    if (!place) break;
    const above = code.split("\n").slice(0, place[1] - 1);
    const at = above.reduce((sum, line) => sum + line.length + 1, place[2].length);
    IMPORT.lastIndex = at;
    const found = IMPORT.exec(code);
    if (!found) break;
    const lines = "\n".repeat(found[0].split("\n").length - 1);
    code = code.slice(0, at) + asAssignment(found) + lines + code.slice(at + found[0].length);
  }
  return code;
}

// Node refuses `import()` to the inspector's code. Only outside a string is `@` a syntax error.
function withoutImportCalls(code) {
  return code.replace(/(?<![\w$.])import(?=\s*\()/g, (word, at) =>
    syntaxErrorIn(`${code.slice(0, at)}@${code.slice(at)}`) ? "__import" : word,
  );
}
Object.defineProperty(globalThis, "__import", { value: (name, options) => import(name, options) });

function asAssignment([, names = "", source, attributes]) {
  const loaded = `await import(${source}${attributes ? `, { with: ${attributes} }` : ""})`;
  const first = /^[\w$]+/.exec(names);
  const all = /\*\s*as\s+([\w$]+)/.exec(names);
  const listed = /{([^}]*)}/.exec(names);
  const parts = [first && `default: ${first[0]}`, listed && listed[1].replace(/\s+as\s+/g, ": ")];
  const pattern = parts.filter(Boolean).join(", ").replace(/\s+/g, " ");
  return `const { ${pattern} } = ${loaded}${all ? `, ${all[1]} = ${loaded}` : ""};`;
}

const session = new inspector.Session();
session.connect();

// The inspector describes a value. To get the value itself, it is asked to put it in this object.
const holder = (globalThis.firecellHolder = {});
let holderId;
session.post("Runtime.evaluate", { expression: "firecellHolder" }, (_, { result }) => {
  holderId = result.objectId;
});
delete globalThis.firecellHolder;

function valueOf({ objectId, value, unserializableValue }) {
  session.post("Runtime.callFunctionOn", {
    objectId: holderId,
    functionDeclaration: "function (value) { this.value = value; }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  return holder.value;
}

function run(which) {
  cell = which;
  which.before = Object.keys(which.env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, which.env);
  Atomics.store(shared, 0, which.number);
  let code = withoutImportCalls(withoutImportStatements(which.code));
  // An object by itself would be taken for a block.
  if (/^\s*{[^]*}\s*$/.test(code) && !syntaxErrorIn(`(${code})`)) code = `(${code})`;
  const expression = `${code}\n//# sourceURL=cell-${which.number}`;
  const options = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
  session.post("Runtime.evaluate", options, async (failure, answer) => {
    if (failure) return; // It was terminated, and the interrupt that did so ends the cell.
    try {
      if (answer.exceptionDetails) throw valueOf(answer.exceptionDetails.exception);
      const value = await valueOf(answer.result);
      if (value !== undefined && cell === which) display(formats(value), true);
      finish(which, null);
    } catch (error) {
      finish(which, described(error));
    }
  });
}

// In a thread of its own, since a busy one takes no signal. A cell that only waits is left behind.
function watchForInterrupts() {
  const { parentPort, workerData } = require("worker_threads");
  const { shared, descriptor } = workerData;
  const BUSY_MS = 250;
  const session = new (require("inspector").Session)();
  const input = new (require("net").Socket)({ fd: descriptor, writable: false });
  require("readline").createInterface({ input }).on("line", (line) => {
    const number = Number(line);
    const taken = Atomics.load(shared, 1);
    parentPort.postMessage(number);
    const isBusy = Atomics.wait(shared, 1, taken, BUSY_MS) === "timed-out";
    if (isBusy && Atomics.load(shared, 0) === number) {
      // Only for now, since Node announces a connected debugger as it exits.
      session.disconnect();
      session.connectToMainThread();
      session.post("Runtime.terminateExecution", () => {
        session.disconnect();
        parentPort.postMessage(number);
      });
    }
  });
}

const watcher = new Worker(`(${watchForInterrupts})()`, {
  eval: true,
  execArgv: [],
  stdout: true,
  stderr: true,
  workerData: { shared, descriptor: INTERRUPTS },
});
watcher.on("message", (number) => {
  Atomics.add(shared, 1, 1);
  Atomics.notify(shared, 1);
  if (cell && cell.number === number) {
    const value = "The cell was interrupted. Any timers and promises that it began go on.";
    finish(cell, { name: "Interrupted", value, traceback: "" });
  }
});

// A stream that is terminated in mid-write would never write again. These writes keep no state.
for (const stream of [process.stdout, process.stderr]) {
  stream._handle.setBlocking(true);
  stream.write = (data, ...rest) => {
    const encoding = rest.find((each) => typeof each === "string");
    writeAll(stream.fd, typeof data === "string" ? Buffer.from(data, encoding) : data);
    rest.filter((each) => typeof each === "function").forEach((done) => process.nextTick(done));
    return true;
  };
}
const { stdout, stderr } = process;
const console = new globalThis.console.Console({ stdout, stderr, ignoreErrors: false });
globalThis.console = console;
globalThis.display = (value, { raw = false } = {}) => display(raw ? value : formats(value), false);
process.on("uncaughtException", (error) => console.error(`Uncaught ${described(error).traceback}`));
process.on("SIGINT", () => {});

// For the same reason, a cell starts from a port's callback and not from within the stream's.
const starts = new MessageChannel();
starts.port2.on("message", (line) => run(JSON.parse(line)));
readline
  .createInterface({ input: new net.Socket({ fd: REQUESTS, writable: false }) })
  .on("line", (line) => starts.port1.postMessage(line))
  .on("close", () => process.exit());
watcher.on("online", () => send("R", ""));
