"""The endpoints at which an MCP client registers, has a person's consent, and gets its tokens."""

import time
from dataclasses import dataclass
from html import escape

from mcp.server.auth.handlers.authorize import AuthorizationHandler
from mcp.server.auth.handlers.register import RegistrationHandler
from mcp.server.auth.handlers.revoke import RevocationHandler
from mcp.server.auth.handlers.token import TokenHandler
from mcp.server.auth.middleware.client_auth import ClientAuthenticator
from mcp.server.auth.provider import construct_redirect_uri
from mcp.server.auth.settings import ClientRegistrationOptions
from msgspec import json
from pydantic import AnyUrl
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from hostler_common.config.settings import Auth
from hostler_common.errors import BadRequest, Forbidden, Unauthorized
from hostler_common.logs import audit
from hostler_common.tasks import KeyedSemaphore
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.caller import Caller
from hostler_master.api.people.browser import http_of, page
from hostler_master.api.people.metadata import OAUTH_PATH, require_sign_on
from hostler_master.api.people.sign_in import SignInRoutes
from hostler_master.http.site import SESSION_COOKIE, Site
from hostler_master.oauth import clients
from hostler_master.oauth.authorization_server import AuthorizationServer, Consent
from hostler_master.status.cluster_status import ClusterStatus

CONSENT_SECONDS = 900
_FETCHES = KeyedSemaphore(1)  # Each person has one client's metadata fetched at a time.

_CONSENT = """
<p><strong>{client}</strong> asks to use the tools of {model} as <strong>{person}</strong>,
with your secrets and connected accounts.</p>
<p>Its access goes to <strong>{destination}</strong>. A client chooses its own name, so allow this only if
you have just connected it yourself.</p>
<form id="consent" class="row" method="post" action="{action}">
  <input type="hidden" name="request" value="{request}">
  <button name="answer" value="deny">Deny</button>
  <button name="answer" value="allow" class="primary">Allow</button>
</form>
"""


@dataclass
class AuthorizationRoutes:
    auth: Auth
    accounts: Accounts
    sign_in: SignInRoutes
    status: ClusterStatus

    async def register(self, request: Request, site: Site) -> Response:
        server = AuthorizationServer(self.accounts, site)
        return await RegistrationHandler(server, ClientRegistrationOptions(enabled=True)).handle(request)

    async def token(self, request: Request, site: Site) -> Response:
        server = AuthorizationServer(self.accounts, site, str((await request.form()).get("resource", "")))
        response: Response = await TokenHandler(server, ClientAuthenticator(server)).handle(request)
        return response

    async def revoke(self, request: Request, site: Site) -> Response:
        server = AuthorizationServer(self.accounts, site)
        return await RevocationHandler(server, ClientAuthenticator(server)).handle(request)

    async def authorize(self, request: Request, site: Site) -> Response:
        """The person signs in first, so that no stranger can have the master fetch or redirect anything."""
        if (caller := await self._signed_in(request, site)) is None:
            return await self.sign_in.begin(site, f"{OAUTH_PATH}/authorize?{request.url.query}")
        if "tools" not in caller.rights:
            raise Forbidden("none of your groups has the right `tools`; ask an admin")
        client = await self._client(request.query_params.get("client_id", ""), caller)
        server = AuthorizationServer(self.accounts, site, client=client)
        checked = await AuthorizationHandler(server).handle(request)
        if server.consent is not None:
            return await self._ask(server.consent, caller, site)
        # Anyone can register a redirect, so an error is shown here, and sends nobody there.
        if location := checked.headers.get("location"):
            cause = dict(AnyUrl(location).query_params()).get("error_description", "")
        else:
            cause = json.decode(checked.body).get("error_description", "")
        raise BadRequest("the client's request is not valid", quote=cause[:500])

    async def consent(self, request: Request, site: Site) -> Response:
        form, caller = await request.form(), http_of(request).caller
        consent = await self.accounts.vault.decrypt(str(form.get("request", "")), Consent, CONSENT_SECONDS)
        if consent is None or consent.session != caller.digest:
            raise BadRequest(
                "this request has expired, or was shown to another session; connect the client again"
            )
        answer = {"error": "access_denied"}
        if form.get("answer") == "allow":
            model = consent.model or str(form.get("model", ""))
            if not consent.model and model not in self._models_with_tools(caller):
                raise BadRequest("choose one of the models that have tools")
            code = await self.accounts.sign_ins.start_grant(
                caller.owner, consent.client_id, consent.client_name, model, consent.code
            )
            audit(caller.name, "client_allow", client=consent.client_name, model=model)
            answer = {"code": code}
        url = construct_redirect_uri(consent.code.redirect_uri, **answer, state=consent.state, iss=site.url)
        return RedirectResponse(url, 303)

    async def _signed_in(self, request: Request, site: Site) -> Caller | None:
        if not (secret := site.cookie(http_of(request).headers, SESSION_COOKIE)):
            return None
        await self.accounts.catch_up()
        try:
            return self.accounts.keyring.identify_session(secret.encode(), time.time(), "tools")
        except (Unauthorized, Forbidden):
            return None

    async def _client(self, client_id: str, caller: Caller) -> clients.Client:
        is_usable = len(client_id) <= clients.MAX_CLIENT_ID
        if is_usable and clients.is_document_url(client_id) and require_sign_on(self.auth).client_documents:
            async with _FETCHES.of(caller.owner):
                return await clients.documented_client(client_id)
        if is_usable and (client := await clients.registered_client(self.accounts.vault, client_id)):
            return client
        raise BadRequest("this client is not registered here; remove the server from it, and add it again")

    async def _ask(self, consent: Consent, caller: Caller, site: Site) -> Response:
        consent.session, uri = caller.digest, AnyUrl(consent.code.redirect_uri)
        model = f"<strong>{escape(consent.model)}</strong>"
        if not consent.model:  # Clients from before 2025-06-18 do not say which endpoint they are for.
            options = "".join(
                f'<option value="{escape(each)}">{escape(each)}</option>'
                for each in self._models_with_tools(caller)
            )
            model = f'<select name="model" form="consent" aria-label="Model">{options}</select>'
        destination = uri.host or "" if uri.scheme == "https" else f"the app that opens {uri.scheme}: links"
        markup = _CONSENT.format(
            client=escape(consent.client_name),
            model=model,
            person=escape(self.accounts.keyring.directory.person(caller.owner, time.time()).name),
            destination=escape("a program on this computer" if clients.is_loopback(uri) else destination),
            action=escape(f"{site.url}{OAUTH_PATH}/consent"),
            request=await self.accounts.vault.encrypt(consent),
        )
        return page(site, "Allow this client?", markup)

    def _models_with_tools(self, caller: Caller) -> list[str]:
        return sorted(choice.name for choice in self.status.choices(caller) if choice.has_tools)
