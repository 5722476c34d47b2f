// The main job, by the official TypeScript client. Arguments: the URL and the protocol's era.

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, era] = process.argv.slice(2);
const options = era === "modern" ? { versionNegotiation: { mode: "auto" } } : {};
const client = new Client({ name: "main-job", version: "1" }, options);
const headers = { Authorization: `Bearer ${process.env.TOKEN}` };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } }));

async function call(name, given) {
  const result = await client.callTool({ name, arguments: given });
  if (result.isError) throw new Error(result.content[0].text);
  return result.structuredContent;
}

const { machine } = await call("create_isolated_machine", { memory_mib: 256, disk_gib: 1 });
const { stdout } = await call("exec", { machine, command: "uname -r" });
await call("destroy_machine", { machine });
const { machines } = await call("list_machines", {});
console.log(JSON.stringify({ version: client.getNegotiatedProtocolVersion(), stdout, machines }));
await client.close();
