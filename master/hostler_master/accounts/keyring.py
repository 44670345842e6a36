"""Finds the caller behind a key, a token or a session, by the hash of its secret. No I/O."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime

from hostler_common.config.settings import Auth
from hostler_common.errors import KeyExpired, KeyRevoked, RequestError, Unauthorized, UnknownCredential
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.directory import Directory
from hostler_master.accounts.groups import combined, groups_giving
from hostler_master.store.key_names import YamlKey, with_new_names
from hostler_master.store.keys import Permissions, StoredKey, owner_id


def digest_of(secret: bytes) -> str:
    """Hashes a secret.

    A fast hash is enough for 192 random bits. Looking it up takes the same time for a near miss.
    """
    return hashlib.sha256(secret).hexdigest()


def why_ended(key: StoredKey, now: float) -> Unauthorized | None:
    if key.revoked_at is not None:
        return KeyRevoked(f"the key of {key.name} was revoked on {_date(key.revoked_at)}; ask an admin")
    if key.expires_at is not None and now >= key.expires_at:
        return KeyExpired(
            f"the key of {key.name} expired on {_date(key.expires_at)}; ask an admin to renew it"
        )
    if key.replaced_at is not None and now >= key.replaced_at:
        when = _date(key.replaced_at)
        return KeyRevoked(f"this key of {key.name} was revoked by a rotation on {when}; use the new one")
    return None


class Keyring:
    """The key manager fills in the named keys, and a reload the YAML's."""

    def __init__(self, auth: Auth) -> None:
        self.named: dict[str, StoredKey] = {}  # by digest, as are the next two
        self.built_in: dict[str, Caller] = {}
        self._callers: dict[str, Caller] = {}  # for the named keys that have been used
        self._people: dict[str, dict[tuple[str, str], Caller]] = {}  # by owner, then by digest and right
        self.directory = Directory(auth)
        self.directory.on_change = self._follow_directory
        self.local_id_of: Callable[[str], str] = str
        self.has_issued_keys = False  # it stays true once they have all ended, and been dropped
        # It is given a caller's `digest`, or the `owner` of a person who has lost all access.
        self.on_revoked: Callable[[str, RequestError], None] = lambda subject, refusal: None
        self.yaml_keys: list[YamlKey] = []
        self._stored_names: Mapping[YamlKey, str] = {}
        self._taken_names: Collection[str] = ()
        self.follow(auth)

    def follow(self, auth: Auth) -> None:
        """Takes the YAML's keys. A new one has a provisional name until `take_names`."""
        earlier = self.built_in
        self.yaml_keys = [("inference", secret) for secret in auth.inference_keys]
        self.yaml_keys += [("admin", secret) for secret in auth.admin_keys]
        self._name_yaml_keys()
        self.directory.follow_reload()
        for digest in earlier.keys() - self.built_in.keys():
            self.on_revoked(digest, KeyRevoked(f"the key {earlier[digest].name} was removed from the YAML"))

    @property
    def has_provisional_names(self) -> bool:
        return any(key not in self._stored_names for key in self.yaml_keys)

    def take_names(self, names: Mapping[YamlKey, str], taken: Collection[str]) -> None:
        self._stored_names, self._taken_names = names, taken
        self._name_yaml_keys()

    def update(self, keys: Iterable[StoredKey], now: float) -> None:
        for key in keys:
            self.named[key.digest] = key
            self.has_issued_keys = True
            self._callers.pop(key.digest, None)
            self._people.pop(key.person, None)
            if key.revoked_at is not None and not key.person:
                self.directory.removed_owners[key.owner] = None
            if isinstance(refusal := why_ended(key, now), KeyRevoked):
                self.on_revoked(key.digest, refusal)

    def drop_ended(self, before: float) -> None:
        self.named = {digest: key for digest, key in self.named.items() if (key.ends_at or before) >= before}
        self._callers.clear()
        self._people.clear()

    def identify(self, secret: bytes, now: float, right: str = "", mcp_model: str = "") -> Caller:
        """Returns the caller behind a key or a token. Raises Unauthorized or Forbidden, with the reason.

        `right` is what the route needs, and `mcp_model` names the MCP endpoint that it is, if it is one.
        """
        digest = digest_of(secret)
        key = self.named.get(digest)
        if key is None:
            if (caller := self.built_in.get(digest)) is not None:
                return caller
            if (grant := self.directory.grant(digest, mcp_model, now)) is not None:
                return self._person(grant.person, grant.id, None, right, now)
            raise UnknownCredential("this key is wrong: the router does not know it; check that it is whole")
        if key.person:
            caller = self._person(key.person, digest, key, right, now)
        elif (caller := self._callers.get(digest)) is None:
            caller = self._callers[digest] = Caller(
                key.name,
                key.permissions,
                owner=key.owner,
                is_named=True,
                digest=digest,
                local_id_of=self.local_id_of,
            )
        if refusal := why_ended(key, now):
            raise refusal
        return caller

    def identify_session(self, secret: bytes, now: float, right: str = "") -> Caller:
        """Returns the person behind a session's cookie. Raises Unauthorized or Forbidden."""
        session = self.directory.session(digest_of(secret), now)
        return self._person(session.person, session.id, None, right, now)

    def name_of(self, secret: bytes) -> str:
        """Returns the name of a secret's key, even if it has ended, or "" for an unknown secret."""
        digest = digest_of(secret)
        known = self.named.get(digest) or self.built_in.get(digest)
        return known.name if known else ""

    def _person(self, owner: str, digest: str, key: StoredKey | None, right: str, now: float) -> Caller:
        person = self.directory.person(owner, now)
        callers = self._people.setdefault(owner, {})
        if (caller := callers.get((digest, right))) is None:
            groups = self.directory.groups_of(owner)
            caller = callers[digest, right] = Caller(
                person.account,
                combined(groups, right, key.permissions if key else None),
                owner=owner,
                is_named=True,
                digest=digest,
                key_name=key.name if key else "",
                groups=groups_giving(right, groups),
                local_id_of=self.local_id_of,
            )
        return caller

    def _follow_directory(self, subject: str, refusal: RequestError | None) -> None:
        self._people.pop(subject, None)
        if refusal is not None:
            self.on_revoked(subject, refusal)

    def _name_yaml_keys(self) -> None:
        names, self.built_in = with_new_names(self.yaml_keys, self._stored_names, self._taken_names), {}
        for (right, secret), name in names.items():
            digest = digest_of(secret.encode())
            self.built_in[digest] = Caller(
                name, Permissions((right,)), owner=owner_id("", secret), digest=digest
            )


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
