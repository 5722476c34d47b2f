// Create a machine on a `firecell serve`, run a command in it and destroy it, by the official client.
//
//     FIRECELL_TOKEN=... node main.ts https://firecell.example.com/mcp [--handshake]

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url = "http://127.0.0.1:8765/mcp", flag] = process.argv.slice(2);
// Left to itself, the client uses the older protocol, which has a handshake.
const options = flag === "--handshake" ? {} : { versionNegotiation: { mode: "auto" as const } };
const client = new Client({ name: "hosted-client", version: "1" }, options);
const headers = { Authorization: `Bearer ${process.env.FIRECELL_TOKEN}` };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } }));

async function call<Result>(name: string, given: Record<string, unknown>): Promise<Result> {
  const result = await client.callTool({ name, arguments: given });
  if (result.isError) throw new Error(JSON.stringify(result.content));
  return result.structuredContent as Result;
}

const size = { memory_mib: 256, disk_gib: 1 };
const { machine } = await call<{ machine: string }>("create_isolated_machine", size);
try {
  const { stdout } = await call<{ stdout: string }>("exec", { machine, command: "uname -r" });
  console.log(`By protocol ${client.getNegotiatedProtocolVersion()}, ${machine} runs ${stdout.trim()}`);
} finally {
  await call("destroy_machine", { machine });
  await client.close();
}
