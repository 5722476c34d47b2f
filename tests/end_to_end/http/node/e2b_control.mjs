// The life of a sandbox, through E2B's SDK for JavaScript.
import assert from "node:assert/strict";
import { ALL_TRAFFIC, Sandbox } from "e2b";

const metadata = { "a key": "a&value" };
const box = await Sandbox.create({ metadata, envs: { COLOUR: "red" }, timeoutMs: 600_000 });
const said = await box.commands.run("echo $COLOUR >state; cat /home/user/state");
assert.equal(said.stdout, "red\n");
assert.ok((await box.getMetrics())[0].memUsed > 0);

await box.setTimeout(3_600_000);
await box.updateNetwork({ allowOut: ["@pip"], denyOut: [ALL_TRAFFIC] });
const info = await box.getInfo();
assert.deepEqual([info.metadata, info.network.allowOut], [metadata, ["@pip"]]);
assert.ok(info.endAt - Date.now() > 600_000);

const [fork] = await box.fork();
const { snapshotId } = await box.createSnapshot();
assert.equal(await box.pause(), true);
assert.equal(await box.isRunning(), false);

async function listed(query) {
  const [pages, ids] = [Sandbox.list({ query, limit: 1 }), []];
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map((each) => each.sandboxId));
  return ids;
}
assert.deepEqual(await listed({ metadata }), [fork.sandboxId, box.sandboxId]);
assert.deepEqual(await listed({ state: ["paused"] }), [box.sandboxId]);

for (const each of [fork, await Sandbox.connect(box.sandboxId), await Sandbox.create(snapshotId)]) {
  assert.equal(await each.files.read("state"), "red\n");
  await each.kill();
}
assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
assert.deepEqual(await listed({}), []);
await assert.rejects(Sandbox.create("no-such-template"), /no image/);
console.log("done");
