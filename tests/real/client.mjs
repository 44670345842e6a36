// Uses the reference servers with the official TypeScript clients: node client.mjs URL KEY legacy|modern
const [url, key, era] = process.argv.slice(2);
const modern = era === "modern";
const { Client } = await import(modern ? "@modelcontextprotocol/client" : "@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = await import(
  modern ? "@modelcontextprotocol/client" : "@modelcontextprotocol/sdk/client/streamableHttp.js"
);

const client = new Client({ name: "test", version: "1" }, modern ? { versionNegotiation: { mode: "auto" } } : {});
const transport = new StreamableHTTPClientTransport(new URL(url), {
  requestInit: { headers: { Authorization: `Bearer ${key}` } },
});
await client.connect(transport);

const progress = [];
const options = { onprogress: (report) => progress.push(report.progress) };
const slow = { name: "trigger-long-running-operation", arguments: { duration: 0.2, steps: 2 } };
await (modern ? client.callTool(slow, options) : client.callTool(slow, undefined, options));
const links = await client.callTool({ name: "get-resource-links", arguments: { count: 2 } });
const prompt = await client.getPrompt({ name: "args-prompt", arguments: { city: "Oslo" } });
const ref = { type: "ref/prompt", name: "completable-prompt" };
console.log(
  JSON.stringify({
    version: transport.protocolVersion,
    tools: (await client.listTools()).tools.map((tool) => tool.name),
    prompts: (await client.listPrompts()).prompts.map((item) => item.name),
    resources: (await client.listResources()).resources.map((item) => item.uri),
    templates: (await client.listResourceTemplates()).resourceTemplates.length,
    prompt: prompt.messages[0].content.text,
    linked: (await client.readResource({ uri: links.content.at(-1).uri })).contents[0].text,
    completion: (await client.complete({ ref, argument: { name: "department", value: "E" } })).completion.values,
    progress,
  }),
);
await client.close();
