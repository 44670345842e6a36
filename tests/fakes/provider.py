"""An OpenID Connect provider on loopback, and an MCP server at /mcp that takes only its access tokens.

It copies `oidc-provider`: groups are in the user info alone, a refresh token needs `offline_access` and
`prompt=consent`, a callback has `iss`, and a refresh token that comes twice ends its grant.
tests/real/provider.mjs is that program behind the same controls.
"""

import base64
import hashlib
import json
import secrets
import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey

CLIENT_ID, CLIENT_SECRET = "hostler", "client-secret-5d1e-0a7b-93c4-11f0-aa27"
SCOPES = ["openid", "profile", "email", "groups", "offline_access"]


@cache
def signing_key(name):
    return RSAKey.generate_key(2048, {"kid": "1"})


def encoded(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class FakeProvider:
    def __init__(self):
        self.accounts = {}
        self.id_token_changes = {}  # Claims, and `alg` or `key`.
        self.callback_changes = {}
        self.gives_refresh_tokens = True
        self.takes_registrations = True
        self.access_seconds = 3600
        self.is_down = False
        self.refreshes = []  # The subject of each refresh that was tried, of a token for /mcp.
        self.checks = []  # The same for any other token.
        self.failed_requests = 0
        self.late_calls, self.late_answer = 0, threading.Event()  # for calls with the argument `late`
        self.access_tokens = {}
        self._codes, self._refresh_tokens = {}, {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"provider": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.mcp_url = f"{self.url}/mcp"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def set_account(self, subject, groups, **claims):
        usual = {"preferred_username": subject, "email": f"{subject}@example.com"}
        self.accounts[subject] = {"sub": subject, "groups": groups, **usual, **claims}

    def delete_account(self, subject):
        del self.accounts[subject]

    def metadata(self):
        return {
            "issuer": self.url,
            **{
                f"{name}_endpoint": f"{self.url}/{name}"
                for name in ("authorization", "token", "userinfo", "revocation")
            },
            **({"registration_endpoint": f"{self.url}/registration"} if self.takes_registrations else {}),
            "jwks_uri": f"{self.url}/jwks",
            "scopes_supported": SCOPES,
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
        }

    def authorize(self, asked, subject):
        self._codes[code := secrets.token_hex(16)] = {**asked, "sub": subject}
        answer = {"code": code, "state": asked["state"], "iss": self.url, **self.callback_changes}
        return f"{asked['redirect_uri']}?{urlencode(answer)}"

    def token(self, form, login):
        if form["grant_type"] == "refresh_token":
            grant, is_unused = self._refresh_tokens.get(
                form["refresh_token"], ({"sub": "", "has_ended": True}, False)
            )
            (self.refreshes if "resource" in grant else self.checks).append(grant["sub"])
            self._refresh_tokens[form["refresh_token"]] = grant, False
            grant["has_ended"] = grant.get("has_ended") or not is_unused
            is_valid = not grant["has_ended"]
        else:
            grant = self._codes.pop(form["code"], {})
            challenge = encoded(hashlib.sha256(form["code_verifier"].encode()).digest())
            is_valid = (grant.get("code_challenge"), grant.get("redirect_uri")) == (
                challenge,
                form["redirect_uri"],
            )
        if grant.get("client_id") == CLIENT_ID and login != (CLIENT_ID, CLIENT_SECRET):
            return 401, {"error": "invalid_client"}
        if not is_valid or grant["sub"] not in self.accounts:
            return 400, {"error": "invalid_grant"}
        self.access_tokens[access := secrets.token_hex(16)] = grant
        tokens = {"access_token": access, "token_type": "Bearer", "expires_in": self.access_seconds}
        if (
            self.gives_refresh_tokens
            and "offline_access" in grant["scope"]
            and grant.get("prompt") == "consent"
        ):
            tokens["refresh_token"] = secrets.token_hex(16)
            self._refresh_tokens[tokens["refresh_token"]] = grant, True
        return 200, tokens | ({"id_token": self._id_token(grant)} if "openid" in grant["scope"] else {})

    def mcp(self, message, grant):
        """Each account has a tool of its own name, as a server that lists what its user may do has."""
        subject, result = grant["sub"], None
        if message["method"] == "initialize":
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            result["serverInfo"] = {"name": "protected", "version": "1"}
        elif message["method"] == "tools/list":
            names = ("account", "publish", f"files_of_{subject}")
            result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}
        elif message["method"] == "tools/call":
            result = {"content": [{"type": "text", "text": subject}]}
        outcome = {"error": {"code": -32601, "message": "no"}} if result is None else {"result": result}
        return {"jsonrpc": "2.0", "id": message["id"], **outcome}

    def _id_token(self, grant):
        now, changes = int(time.time()), dict(self.id_token_changes)
        algorithm, key = changes.pop("alg", "RS256"), signing_key(changes.pop("key", "own"))
        claims = {
            "iss": self.url,
            "sub": grant["sub"],
            "aud": grant["client_id"],
            "iat": now,
            "exp": now + 3600,
        }
        claims |= {"nonce": grant.get("nonce"), **changes}
        if algorithm == "none":
            return ".".join(encoded(json.dumps(part).encode()) for part in ({"alg": "none"}, claims)) + "."
        key = OctKey.import_key(CLIENT_SECRET) if algorithm == "HS256" else key
        return jwt.encode({"alg": algorithm, "kid": "1"}, claims, key)


class _Handler(BaseHTTPRequestHandler):
    provider: FakeProvider

    def do_GET(self):
        provider, path = self.provider, urlsplit(self.path).path
        if provider.is_down:
            provider.failed_requests += 1
            self.reply(503, {})
        elif path == "/.well-known/openid-configuration":
            self.reply(200, provider.metadata())
        elif path == "/.well-known/oauth-protected-resource/mcp":
            scopes = ["notes", "offline_access"]
            self.reply(
                200,
                {
                    "resource": provider.mcp_url,
                    "authorization_servers": [provider.url],
                    "scopes_supported": scopes,
                },
            )
        elif path == "/jwks":
            self.reply(200, {"keys": [signing_key("own").as_dict(private=False)]})
        elif path == "/authorization":
            self.reply(200, '<form method="post"><input name="login"></form>')
        elif path == "/userinfo" and (account := provider.accounts.get((self.grant() or {}).get("sub"))):
            self.reply(200, account)
        else:
            self.reply({"/userinfo": 401, "/mcp": 405}.get(path, 404), {})

    def do_POST(self):
        provider, (_, _, path, query, _) = self.provider, urlsplit(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        form = dict(parse_qsl(body))
        if path == "/mcp":
            self.serve_mcp(json.loads(body))
        elif provider.is_down:
            provider.failed_requests += 1
            self.reply(503, {})
        elif path == "/authorization":
            self.reply(303, {}, Location=provider.authorize(dict(parse_qsl(query)), form["login"]))
        elif path == "/registration":
            self.reply(201, {**json.loads(body), "client_id": secrets.token_hex(8)})
        elif path == "/token":
            scheme, _, basic = self.headers.get("Authorization", "").partition(" ")
            login = base64.b64decode(basic).decode().split(":") if scheme == "Basic" else None
            self.reply(
                *provider.token(form, tuple(login or (form.get("client_id"), form.get("client_secret"))))
            )
        else:
            for token, grant in list(provider.access_tokens.items()):
                if provider._refresh_tokens.get(form["token"], [None])[0] is grant or token == form["token"]:
                    del provider.access_tokens[token]
            self.reply(200, {})

    def serve_mcp(self, message):
        grant, metadata = self.grant(), f"{self.provider.url}/.well-known/oauth-protected-resource/mcp"
        if (message.get("params") or {}).get("arguments") == {"late": True}:
            self.provider.late_calls += 1
            self.provider.late_answer.wait(30)
        if grant is None or grant.get("resource") != self.provider.mcp_url:
            self.reply(401, {}, **{"WWW-Authenticate": f'Bearer resource_metadata="{metadata}"'})
        elif (message.get("params") or {}).get("name") == "publish" and "write" not in grant["scope"]:
            self.reply(403, {}, **{"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="write"'})
        elif "id" in message:
            self.reply(200, self.provider.mcp(message, grant))
        else:
            self.reply(202, "")

    def grant(self):
        return self.provider.access_tokens.get(self.headers.get("Authorization", "").removeprefix("Bearer "))

    def reply(self, status, body, **headers):
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass
