"""Sends a browser to the provider, and gives it a session when it comes back.

What a sign-in must remember is in an encrypted cookie, so any master can finish it, and no other browser can.
"""

import logging
import secrets
from dataclasses import dataclass

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from hostler_common.config.settings import Config
from hostler_common.errors import BadRequest, Forbidden
from hostler_common.logs import audit
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.groups import listed_groups
from hostler_master.api.people.browser import http_of
from hostler_master.http.site import SESSION_COOKIE, Site
from hostler_master.oauth.sign_on import SignOn

log = logging.getLogger("hostler.master")

CALLBACK_PATH = "/router/auth/callback"
LOGIN_COOKIE = "hostler_login"
LOGIN_SECONDS = 900
MAX_RETURN_PATH = 2600  # Its cookie must stay under a browser's 4096 bytes.


class _Login(msgspec.Struct, array_like=True):
    challenge: tuple[str, str, str]
    return_path: str
    asks_consent: bool


@dataclass
class SignInRoutes:
    config: Config
    accounts: Accounts
    sign_on: SignOn

    async def login(self, request: Request, site: Site) -> Response:
        return await self.begin(site, "/ui/")

    async def begin(self, site: Site, return_path: str, *, asks_consent: bool = False) -> Response:
        provider = await self.sign_on.provider()
        from hostler_master.oauth.provider import Challenge

        if len(return_path) > MAX_RETURN_PATH:
            raise BadRequest(
                "this address is too long to come back to; sign in on the dashboard, and open it again"
            )
        challenge = Challenge(*(secrets.token_urlsafe(32) for _ in Challenge._fields))
        url = await provider.authorization_url(site.url + CALLBACK_PATH, challenge, asks_consent=asks_consent)
        response = RedirectResponse(url, 303)
        login = await self.accounts.vault.encrypt(_Login(challenge, return_path, asks_consent))
        site.set_cookie(response, LOGIN_COOKIE, login, LOGIN_SECONDS)
        return response

    async def callback(self, request: Request, site: Site) -> Response:
        provider, query = await self.sign_on.provider(), request.query_params
        from hostler_master.oauth.provider import Challenge

        login = await self._login_of(request, site)
        challenge, settings = Challenge(*login.challenge), provider.settings
        if not secrets.compare_digest(query.get("state", "").encode(), challenge.state.encode()):
            raise BadRequest(
                "this answer is for another sign-in than the last that this browser began; try again"
            )
        if "error" in query or "code" not in query:
            said = f"{query.get('error', 'no code')} {query.get('error_description', '')}".strip()[:300]
            raise Forbidden("the provider did not sign you in", quote=said)
        tokens = await provider.exchange(
            query["code"], query.get("iss", ""), site.url + CALLBACK_PATH, challenge
        )
        identity = await provider.identify(tokens, challenge.nonce)
        is_listed = bool(listed_groups(settings, identity.groups))
        person = await self.accounts.people.sign_in(
            identity, tokens.refresh_token or "", settings.recheck, may_be_new=is_listed
        )
        if person is None or not is_listed:
            groups = ", ".join(identity.groups[:20]) or "nothing"
            raise Forbidden(
                "you are in no group that this router lists, so you have no access; ask an admin",
                quote=f"the provider's claim `{settings.groups_claim}` has {groups}",
            )
        if not person.has_refresh_token:
            # The standard gives one only after a consent screen, which some providers forbid their users.
            if not login.asks_consent:
                return await self.begin(site, login.return_path, asks_consent=True)
            log.warning(
                "the provider gave no refresh token for %s, so their keys work for 12 hours after each "
                "sign-in; allow this client refresh tokens and the scope offline_access",
                person.name,
            )
        secret = await self.accounts.sign_ins.start_session(person.owner)
        audit(person.account, "sign_in", groups=",".join(listed_groups(settings, person.groups)))
        response = RedirectResponse(site.url + login.return_path, 303)
        site.set_cookie(response, SESSION_COOKIE, secret, self.config.timings.session)
        site.set_cookie(response, LOGIN_COOKIE, "", 0)
        return response

    async def _login_of(self, request: Request, site: Site) -> _Login:
        cookie = site.cookie(http_of(request).headers, LOGIN_COOKIE)
        if not cookie or (login := await self.accounts.vault.decrypt(cookie, _Login, LOGIN_SECONDS)) is None:
            raise BadRequest(f"this browser began no sign-in at {site.url} in the last 15 minutes; try again")
        return login
