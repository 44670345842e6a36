// An official TypeScript client that is given only a URL: node oauth-client.mjs URL legacy|modern
// It prints the address to open, and reads the callback's. Then each line is a call, and it prints the result.
import { createInterface } from "node:readline";

const [url, era] = process.argv.slice(2);
const modern = era === "modern";
const { Client } = await import(modern ? "@modelcontextprotocol/client" : "@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = await import(
  modern ? "@modelcontextprotocol/client" : "@modelcontextprotocol/sdk/client/streamableHttp.js"
);

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const [redirectUrl, saved] = ["http://localhost:8787/callback", {}];
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "TypeScript client", redirect_uris: [redirectUrl] },
  clientInformation: () => saved.client,
  saveClientInformation: (client) => void (saved.client = client),
  tokens: () => saved.tokens,
  saveTokens: (tokens) => void (saved.tokens = tokens),
  codeVerifier: () => saved.verifier,
  saveCodeVerifier: (verifier) => void (saved.verifier = verifier),
  discoveryState: () => saved.discovery,
  saveDiscoveryState: (discovery) => void (saved.discovery = discovery),
  redirectToAuthorization: (address) => void (saved.address = address),
};
const newTransport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const newClient = () => new Client({ name: "test", version: "1" }, modern ? { versionNegotiation: { mode: "auto" } } : {});

const first = newTransport();
await newClient()
  .connect(first)
  .catch((error) => {
    if (!saved.address) throw error;
  });
console.log(saved.address.href);
const answer = new URL((await lines.next()).value).searchParams;
await first.finishAuth(modern ? answer : answer.get("code"));

const client = newClient();
await client.connect(newTransport());
for await (const line of lines) console.log(JSON.stringify(await client.callTool(JSON.parse(line))));
await client.close();
