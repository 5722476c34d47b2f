// Look at what a command would do, undo one that fails, and try another in a fork.
//
//     npm install PATH/TO/firecell-0.1.0.tgz
//     FIRECELL_TOKEN=... node main.ts https://firecell.example.com

import { Firecell, FirecellError } from "firecell";

const [url = "http://127.0.0.1:8765"] = process.argv.slice(2);
const firecell = new Firecell(url, { token: process.env.FIRECELL_TOKEN });

await using machine = await firecell.create({ memory_mib: 256, disk_gib: 1 });
await machine.write("data/users.csv", "ada\ngrace\n");

const dryRun = await machine.exec("rm data/*.csv", { rollback: "always" });
console.log(`It would delete ${dryRun.effects.files.deleted}`);

const failed = await machine.run("echo > data/users.csv; false", { rollback: "on_failure" });
console.log(`It exited with ${failed.exit_code}, and was ${failed.rolled_back ? "undone" : "kept"}`);

await using fork = await machine.fork();
await fork.run(["mv", "data/users.csv", "data/people.csv"]);
try {
  await fork.read("data/users.csv");
} catch (error) {
  if (!(error instanceof FirecellError)) throw error;
  console.log(`In the fork: ${error.reason}`);
}

const stdin = await machine.read("data/users.csv");
await machine.run(["tr", "a-z", "A-Z"], { stdin, on_stdout: (data) => process.stdout.write(data) });
