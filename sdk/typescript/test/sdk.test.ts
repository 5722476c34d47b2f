// Run by tests/end_to_end/http/test_typescript_sdk.py, which also installs the package.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { after, test } from "node:test";

import { Firecell, FirecellError } from "firecell";

const url = process.env.FIRECELL_URL!;
const firecell = new Firecell(url, { token: process.env.FIRECELL_TOKEN });
const SMALL = { memory_mib: 256, disk_gib: 1 };
const machine = await firecell.create({
  ...SMALL,
  env: { TEAM: "search" },
  labels: { team: "a&b" },
});
after(() => machine.destroy());

async function ended(pid: string): Promise<void> {
  const waited = await machine.run(`tail --pid=${Number(pid)} -s 0.05 -f /dev/null`, {
    timeout_s: 60,
  });
  assert.ok(waited.ok);
}

test("machines are found by name and by label", async () => {
  assert.equal((await (await firecell.get(machine.name)).exec("echo $TEAM")).stdout, "search\n");
  assert.equal((await firecell.machines({ labels: { team: "a&b" } }))[0]?.name, machine.name);
  assert.deepEqual(await firecell.machines({ labels: { team: "a" } }), []);
});

test("exec is for a model, and follows a slow command", async () => {
  const result = await machine.exec(String.raw`sleep 1.2; printf '\033[2Jhi'; touch made; exit 3`);
  assert.deepEqual([result.stdout, result.exit_code], ["hi", 3]);
  assert.deepEqual(result.effects.files.added, ["/home/agent/made"]);
});

test("run passes bytes and arguments whole", async () => {
  const stdin = randomBytes(3_000_000);
  assert.ok((await machine.run(["cat"], { stdin })).stdout.equals(stdin));
  const result = await machine.run(["sh", "-c", 'printf "%s $USER" "$0" >&2', "$(a) 'b'"], {
    user: "root",
  });
  assert.equal(String(result.stderr), "$(a) 'b' root");
  assert.equal((await machine.run("head -c 2", { stdin })).stdout.length, 2);
  assert.equal((await machine.run("sleep 600", { timeout_s: 0.2 })).status, "timed_out");
});

test("a job waits for its callback, which misses nothing", async () => {
  let sizeBytes = 0;
  const on_stdout = async (data: Buffer) => {
    if (sizeBytes === 0) assert.equal((await machine.run("test -e printed")).exit_code, 1);
    sizeBytes += data.length;
  };
  const result = await machine.run("head -c 20000000 /dev/zero; touch printed", { on_stdout });
  assert.deepEqual([sizeBytes, result.stdout.length, result.ok], [20_000_000, 0, true]);
});

test("a background job is written to, and found again", async () => {
  await using job = await machine.start("cat; echo bye", { label: "echo" });
  await job.write("one\n");
  for await (const { stdout } of job.stream()) {
    assert.equal(String(stdout), "one\n");
    break;
  }
  const listed = (await machine.jobs()).find(({ label }) => label === "echo")!;
  await Promise.all([job.write("two\n"), job.closeStdin()]);
  assert.equal(String((await job.wait()).stdout), "two\nbye\n");
  assert.equal(String((await machine.job(listed.job).wait()).stdout), "one\ntwo\nbye\n");
});

test("a terminal is resized, and a job signalled", async () => {
  await using job = await machine.start("read; stty size; sleep 600", { interactive: true });
  await job.resize(11, 77);
  await job.write("\n");
  let seen = "";
  const on_stdout = (data: Buffer) => (seen += data).includes("11 77\r\n") && job.signal("TERM");
  assert.equal((await job.wait({ on_stdout })).exit_code, 143);
});

test("dropped output is an error unless it is skipped", async () => {
  const job = await machine.start("echo; read; head -c 20000000 /dev/zero; echo > flooded");
  for await (const _ of job.stream()) break; // Or it would wait for its first reader.
  await job.write("\n");
  await machine.run("until [ -e flooded ]; do sleep 0.05; done");
  await assert.rejects(job.wait(), { code: "not_found", message: /skip_gaps/ });
  assert.ok((await job.wait({ skip_gaps: true })).ok);
});

test("aborting run or exec kills the command", async () => {
  for (const method of ["run", "exec"] as const) {
    await machine.run("rm -f pid; mkfifo pid");
    const controller = new AbortController();
    const running = machine[method]("echo $$ > pid; sleep 600", { signal: controller.signal });
    const pid = await machine.run("cat pid");
    controller.abort(new Error("enough"));
    await assert.rejects(running, { message: "enough" });
    await ended(String(pid.stdout));
  }
});

test("input that fails kills the command", async () => {
  async function* stdin(): AsyncGenerator<Uint8Array> {
    throw new Error("no more");
  }
  await assert.rejects(machine.run("cat", { stdin: stdin() }), { message: "no more" });
});

test("files are exact, and their errors have reasons", async () => {
  const [path, data] = ["a b/c&d=?#.bin", randomBytes(1_000_000)];
  await machine.write(path, new Blob([data]).stream());
  assert.ok((await machine.read(path)).equals(data));
  assert.equal((await machine.stat(path)).size_bytes, data.length);
  await machine.mkdir("x/y");
  await machine.move(path, "x/z");
  assert.deepEqual(
    (await machine.list("x")).map(({ name }) => name),
    ["y", "z"],
  );
  await assert.rejects(machine.read("x"), { reason: "is_directory" });
  await machine.remove("x", { recursive: true });
  await assert.rejects(machine.read("x"), { code: "not_found", reason: "no_such_file" });
  await assert.rejects(machine.write("/etc/x", "x"), { reason: "not_permitted" });
  await machine.write("/etc/x", "", { user: "root" });
});

test("checkpoints, forks and snapshots", async () => {
  await using own = await firecell.create(SMALL);
  await own.write("state", "first\n");
  const checkpoint = "first";
  await own.checkpoint(checkpoint);
  await own.write("state", "second\n");
  assert.match((await own.diff({ since: checkpoint, path: "state" })).patch!, /\+second/);
  await using fork = await own.fork();
  await own.restore(checkpoint);
  await own.deleteCheckpoint(checkpoint);
  assert.equal(String(await own.read("state")), "first\n");
  await own.replaceWith(fork);
  await own.saveSnapshot("saved");
  await using copy = await firecell.create({
    from_snapshot: (await firecell.snapshots())[0]!.name,
  });
  await firecell.deleteSnapshot("saved");
  await copy.extend(600);
  await copy.suspend();
  assert.equal(String(await copy.read("state")), "second\n");
  assert.match((await copy.expose(8000)).url!, /^http/);
});

test("egress and credentials are within policy", async () => {
  await assert.rejects(machine.setEgress(["other.example.com"]), { code: "policy_denied" });
  await machine.setEgress(["api.example.com"]);
  assert.deepEqual((await machine.info()).egress, ["api.example.com"]);
  const placeholder = String(
    (await machine.run(["printenv", "EXAMPLE_TOKEN"], { credentials: ["example"] })).stdout,
  );
  assert.ok(placeholder.length > 10 && !placeholder.includes("the-real-secret"));
});

test("code keeps its state", async () => {
  await machine.runCode("x = 6");
  assert.equal((await machine.runCode("x * 7")).result, "42");
  assert.equal((await machine.runCode("1 / 0")).error?.name, "ZeroDivisionError");
  assert.equal((await machine.runCode("[1, 2].length", { language: "javascript" })).result, "2");
});

test("bad input gets a clear error", async () => {
  for (const bad of [
    "http://firecell.example.com",
    `${url}/v1`,
    "https://a:b@example.com",
    "nonsense",
  ]) {
    assert.throws(() => new Firecell(bad), { code: "invalid_argument" });
  }
  assert.throws(() => new Firecell(url, { token: "a\nb" }), FirecellError);
  await assert.rejects(new Firecell(url, { token: "wrong" }).machines(), { code: "policy_denied" });
  await assert.rejects(machine.deleteCheckpoint(".."), { code: "invalid_argument" });
  // @ts-expect-error The types know each argument and its values.
  await assert.rejects(machine.exec("true", { rollback: "maybe" }), { code: "invalid_argument" });
});

test("a rate limit is waited out, and a stranger's answer is an error", async () => {
  const statuses = [429, 200, 502];
  const server = createServer((_, response) => {
    response
      .writeHead(statuses.shift()!, { "Retry-After": "0.01", Connection: "close" })
      .end('{"snapshots": []}');
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const other = new Firecell(`http://127.0.0.1:${(server.address() as AddressInfo).port}`);
  try {
    assert.deepEqual(await other.snapshots(), []);
    await assert.rejects(other.snapshots(), { code: "not_ready", message: /status 502/ });
  } finally {
    server.close();
  }
});
