"""Every person that a master knows, with their sessions and their MCP clients' tokens. No I/O."""

from collections.abc import Callable, Iterable

from hostler_common.config.settings import Auth
from hostler_common.errors import (
    Forbidden,
    KeyRevoked,
    RequestError,
    SignInNeeded,
    Unauthorized,
    UnknownCredential,
)
from hostler_master.accounts.groups import listed_groups, permissions_from
from hostler_master.store.keys import Permissions
from hostler_master.store.people import Person, SignIn

UNCHECKED_SECONDS = 12 * 3600  # A sign-in lasts this long if the provider gave no refresh token.


class Directory:
    """`People` fills it from the store, and the keyring reads it for each request of a person."""

    def __init__(self, auth: Auth) -> None:
        self.people: dict[str, Person] = {}  # by owner
        self.sign_ins: dict[str, SignIn] = {}  # by ID
        self.removed_owners: dict[str, None] = {}  # These are in the order heard of, with revoked keys' too.
        # It is given an owner or the ID of a sign-in, and why that has ended if it has.
        self.on_change: Callable[[str, RequestError | None], None] = lambda subject, refusal: None
        self._by_access_token: dict[str, SignIn] = {}
        self._groups: dict[str, list[Permissions]] = {}  # by owner
        self._auth = auth

    def follow_reload(self) -> None:
        for owner, person in self.people.items():
            self._note_person(owner, person)

    def update(self, people: Iterable[Person], sign_ins: Iterable[SignIn]) -> None:
        for person in people:
            for owner in person.former_owners:
                self.removed_owners[owner] = None
                if self.people.pop(owner, None):
                    del self._groups[owner]
                    self.on_change(owner, _removed())
            self.people[owner := person.owner] = person
            self._note_person(owner, person)
        for sign_in in sign_ins:
            self._forget(sign_in.id)
            self.sign_ins[sign_in.id] = sign_in
            if sign_in.access_digest:
                self._by_access_token[sign_in.access_digest] = sign_in
            if sign_in.is_revoked:
                self.on_change(sign_in.id, _revoked(sign_in))

    def drop_expired(self, now: float) -> None:
        for sign_in in [each for each in self.sign_ins.values() if each.expires_at < now]:
            self._forget(sign_in.id)

    def session(self, digest: str, now: float) -> SignIn:
        """Raises Unauthorized."""
        session = self.sign_ins.get(digest)
        if session is None or session.client_id:
            raise UnknownCredential("your session has ended; sign in again")
        if session.is_revoked:
            raise _revoked(session)
        if now >= session.expires_at:
            raise SignInNeeded("your session has expired; sign in again")
        return session

    def grant(self, access_digest: str, model: str, now: float) -> SignIn | None:
        """Returns the grant that an access token is from, if any. Raises Unauthorized if it will not do."""
        if (grant := self._by_access_token.get(access_digest)) is None:
            return None
        if grant.is_revoked:
            raise _revoked(grant)
        if now >= grant.access_expires_at:
            raise SignInNeeded("this token has expired; refresh it")
        if model != grant.model:
            raise Unauthorized("this token is good only for the MCP endpoint that it was issued for")
        return grant

    def grant_of(self, access_digest: str) -> SignIn | None:
        return self._by_access_token.get(access_digest)

    def grants_of(self, owner: str, now: float) -> list[SignIn]:
        """Returns the person's grants that have tokens, and have not ended."""
        own = (each for each in self._by_access_token.values() if each.person == owner)
        return [each for each in own if not each.is_revoked and each.expires_at > now]

    def person(self, owner: str, now: float) -> Person:
        """Returns a person who has access now. Raises Unauthorized or Forbidden."""
        if (person := self.people.get(owner)) is None:
            raise _removed() if owner in self.removed_owners else UnknownCredential("this person is unknown")
        if refusal := self.why_refused(person, owner, now):
            raise refusal
        return person

    def groups_of(self, owner: str) -> list[Permissions]:
        return self._groups[owner]

    def why_refused(self, person: Person, owner: str, now: float) -> RequestError | None:
        if person.removed_at is not None:
            return _removed()
        if person.refused_at is not None:
            return SignInNeeded(f"the provider no longer vouches for {person.name}; sign in to the dashboard")
        if not person.has_refresh_token and now >= person.signed_in_at + UNCHECKED_SECONDS:
            return SignInNeeded(f"the sign-in of {person.name} has expired; sign in to the dashboard again")
        if not self._groups.get(owner):
            return Forbidden(f"{person.name} is in no group that auth.oidc lists; ask an admin")
        return None

    def _note_person(self, owner: str, person: Person) -> None:
        oidc = self._auth.oidc
        self._groups[owner] = (
            [permissions_from(oidc.groups[name]) for name in listed_groups(oidc, person.groups)]
            if oidc and oidc.issuer == person.issuer
            else []
        )
        self.on_change(owner, self.why_refused(person, owner, person.signed_in_at))

    def _forget(self, sign_in_id: str) -> None:
        if earlier := self.sign_ins.pop(sign_in_id, None):
            self._by_access_token.pop(earlier.access_digest, None)


def _removed() -> KeyRevoked:
    return KeyRevoked("an admin has removed this person, with their sessions and keys")


def _revoked(sign_in: SignIn) -> SignInNeeded:
    return SignInNeeded(
        f"{'this token was revoked' if sign_in.client_id else 'you are signed out'}; sign in again"
    )
