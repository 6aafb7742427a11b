// Connects an official TypeScript client as the JSON argument says, and prints the list of tools.
// Then each line of stdin is a tool call, and its result is printed.
import { createInterface } from "node:readline";

const { name, mode, transport, url, headers, launch } = JSON.parse(process.argv[1]);
const modules = {
  client: ["client", "client/stdio"],
  sdk: ["index", "stdio", "streamableHttp", "sse"].map((file) => `sdk/client/${file}.js`),
}[name];
const api = {};
for (const module of modules) {
  Object.assign(api, await import(`@modelcontextprotocol/${module}`));
}
const transports = {
  stdio: () => new api.StdioClientTransport(launch),
  http: () => new api.StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } }),
  sse: () => new api.SSEClientTransport(new URL(url), { requestInit: { headers } }),
};

const options = mode ? { versionNegotiation: { mode } } : {};
const client = new api.Client({ name: "tideyard-tests", version: "1" }, options);
await client.connect(transports[transport]());
console.log(JSON.stringify(await client.listTools()));
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await client.callTool(JSON.parse(line))));
}
await client.close();
