"""The documents that lead an MCP client from a 401 to the endpoints at which it signs in."""

from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hostler_common.apis import mcp
from hostler_common.config.settings import Auth, Oidc
from hostler_common.errors import NotFound
from hostler_master.api.people.browser import http_of
from hostler_master.http.site import MCP_SCOPE, RESOURCE_METADATA_PATH, Site

OAUTH_PATH = "/router/oauth"
# Behind a proxy's prefix, the second is the only one that clients look for beneath the prefix.
SERVER_METADATA_PATHS = ("/.well-known/oauth-authorization-server", "/.well-known/openid-configuration")


def require_sign_on(auth: Auth) -> Oidc:
    if auth.oidc is None:
        raise NotFound("sign-on is off, so send a key; or set auth.oidc in the master's YAML")
    return auth.oidc


@dataclass
class MetadataRoutes:
    auth: Auth

    async def resource(self, request: Request, site: Site) -> Response:
        """It is given for any ID, as a caller without a key must not learn which models there are."""
        require_sign_on(self.auth)
        model = mcp.model_in(http_of(request).path.removeprefix(RESOURCE_METADATA_PATH))
        return JSONResponse(
            {
                "resource": site.mcp_url(model),
                "authorization_servers": [site.url],
                "scopes_supported": [MCP_SCOPE],
                "bearer_methods_supported": ["header"],
                "resource_name": "Hostler",
            }
        )

    async def server(self, request: Request, site: Site) -> Response:
        oidc, endpoints = require_sign_on(self.auth), site.url + OAUTH_PATH
        methods = ["none", "client_secret_post", "client_secret_basic"]
        return JSONResponse(
            {
                "issuer": site.url,
                "authorization_endpoint": f"{endpoints}/authorize",
                "token_endpoint": f"{endpoints}/token",
                "registration_endpoint": f"{endpoints}/register",
                "revocation_endpoint": f"{endpoints}/revoke",
                "scopes_supported": [MCP_SCOPE],
                "response_types_supported": ["code"],
                "grant_types_supported": ["authorization_code", "refresh_token"],
                "token_endpoint_auth_methods_supported": methods,
                "revocation_endpoint_auth_methods_supported": methods,
                "code_challenge_methods_supported": ["S256"],
                "client_id_metadata_document_supported": oidc.client_documents,
                "authorization_response_iss_parameter_supported": True,
                # No ID token is issued, but the TypeScript client refuses the document without these.
                "jwks_uri": f"{endpoints}/keys",
                "subject_types_supported": ["public"],
                "id_token_signing_alg_values_supported": [],
            }
        )

    async def keys(self, request: Request, site: Site) -> Response:
        require_sign_on(self.auth)
        return JSONResponse({"keys": []})
