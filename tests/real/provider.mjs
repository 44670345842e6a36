// `oidc-provider` on loopback, and an MCP server of the official SDK at /mcp that takes only its access tokens.
//   node provider.mjs PORT CLIENT_SECRET REDIRECT_URI...
// PUT and DELETE /accounts/SUBJECT change who it knows. Its sign-in page asks for a name, and no password.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import Provider from "oidc-provider";

const [port, secret, ...redirects] = process.argv.slice(2);
const url = `http://127.0.0.1:${port}`;
const [resource, metadataPath] = [`${url}/mcp`, "/.well-known/oauth-protected-resource/mcp"];
const accounts = new Map();

const provider = new Provider(url, {
  clients: [
    {
      client_id: "hostler",
      client_secret: secret,
      redirect_uris: redirects,
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
  claims: { profile: ["preferred_username"], email: ["email"], groups: ["groups"] },
  scopes: ["openid", "offline_access", "notes"],
  findAccount: (_, id) => accounts.get(id) && { accountId: id, claims: () => ({ sub: id, ...accounts.get(id) }) },
  rotateRefreshToken: true,
  ttl: { AccessToken: 3600, Grant: 86400, IdToken: 3600, Interaction: 600, RefreshToken: 86400, Session: 86400 },
  features: {
    devInteractions: { enabled: false },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: { getResourceServerInfo: () => ({ scope: "notes", accessTokenFormat: "opaque" }) },
  },
});

async function interact(request, response) {
  const { prompt, params, session, grantId } = await provider.interactionDetails(request, response);
  if (prompt.name === "login" && request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><input name="login" aria-label="Login"><button>Continue</button></form>');
  }
  if (prompt.name === "login") {
    const accountId = new URLSearchParams(await text(request)).get("login");
    return provider.interactionFinished(request, response, { login: { accountId } });
  }
  const grant = grantId
    ? await provider.Grant.find(grantId)
    : new provider.Grant({ accountId: session.accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (params.resource) grant.addResourceScope(params.resource, "notes");
  return provider.interactionFinished(request, response, { consent: { grantId: await grant.save() } });
}

async function serveMcp(request, response) {
  const token = await provider.AccessToken.find(request.headers.authorization?.replace("Bearer ", ""));
  if (token?.aud !== resource) {
    response.writeHead(401, { "WWW-Authenticate": `Bearer resource_metadata="${url}${metadataPath}"` });
    return response.end();
  }
  const server = new McpServer({ name: "protected", version: "1" });
  server.registerTool("account", {}, () => ({ content: [{ type: "text", text: token.accountId }] }));
  const transport = new StreamableHTTPServerTransport({ sessionIdGenerator: undefined });
  await server.connect(transport);
  return transport.handleRequest(request, response);
}

const serveProvider = provider.callback();
createServer(async (request, response) => {
  const [, first, subject] = request.url.split("/");
  if (first === "interaction") return interact(request, response);
  if (first === "mcp") return serveMcp(request, response);
  if (request.url === metadataPath) {
    response.setHeader("Content-Type", "application/json");
    return response.end(
      JSON.stringify({ resource, authorization_servers: [url], scopes_supported: ["notes", "offline_access"] }),
    );
  }
  if (first !== "accounts") return serveProvider(request, response);
  if (request.method === "PUT") accounts.set(subject, JSON.parse(await text(request)));
  else accounts.delete(subject);
  return response.end();
}).listen(Number(port), "127.0.0.1");
