// Connects an official TypeScript client that answers a server's requests, as the JSON argument says.
// It makes the calls that the argument lists, and prints their results and the progress that it heard.
const { name, mode, transport, url, headers, launch, calls } = JSON.parse(process.argv[1]);
const modules = {
  client: ["client", "client/stdio"],
  sdk: ["types.js", ...["index", "stdio", "streamableHttp", "sse"].map((it) => `client/${it}.js`)].map((it) => `sdk/${it}`),
}[name];
const api = Object.assign({}, ...(await Promise.all(modules.map((it) => import(`@modelcontextprotocol/${it}`)))));
const capabilities = { sampling: {}, elicitation: {}, roots: {} };
const client = new api.Client({ name: "tests", version: "1" }, { capabilities, versionNegotiation: mode && { mode } });

for (const [method, schema, result] of [
  ["sampling/createMessage", "CreateMessage", { role: "assistant", model: "m", content: { type: "text", text: "sampled!" } }],
  ["elicitation/create", "Elicit", { action: "accept", content: { name: "Elicited" } }],
  ["roots/list", "ListRoots", { roots: [{ uri: "file:///rooted" }] }],
]) {
  client.setRequestHandler(name === "sdk" ? api[`${schema}RequestSchema`] : method, () => result);
}
const Web = { http: api.StreamableHTTPClientTransport, sse: api.SSEClientTransport }[transport];
await client.connect(Web ? new Web(new URL(url), { requestInit: { headers } }) : new api.StdioClientTransport(launch));

const [results, progress] = [[], []];
const options = { onprogress: (report) => progress.push(report.progress) };
await client.listTools();
for (const [tool, args] of calls) {
  const call = { name: tool, arguments: args };
  results.push(await (name === "sdk" ? client.callTool(call, undefined, options) : client.callTool(call, options)));
}
console.log(JSON.stringify({ results, progress }));
await client.close();
