"""What signing in, a check with the provider and an admin's removal do to a person. No I/O."""

import hashlib
import re
from collections.abc import Collection
from itertools import count
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hostler_common.errors import Conflict, Forbidden
from hostler_master.store.people import ACCOUNT_PREFIX, Person

MAX_PEOPLE = 10_000
MAX_NAME = 40


class Identity(NamedTuple):
    """What the provider says of someone."""

    issuer: str
    subject: str
    username: str
    email: str
    groups: tuple[str, ...]

    @property
    def person_id(self) -> str:
        return hashlib.sha256(msgspec.json.encode([self.issuer, self.subject])).hexdigest()


def new_person(identity: Identity, taken: Collection[str], now: float) -> Person:
    """Names a person after their username. Someone else with the same one gets a number after it."""
    if len(taken) >= MAX_PEOPLE:
        raise Conflict(f"this router knows {MAX_PEOPLE:,} people, which is the limit")
    typed = (identity.username or identity.email or identity.subject).partition("@")[0].lower()
    stem = re.sub(r"[^\w.+-]+", "-", typed).strip("._+-")[:MAX_NAME] or "user"
    candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    # A person's keys are named `PERSON:KEY`, which must not look like an account.
    name = next(each for each in candidates if each not in taken and f"{each}:" != ACCOUNT_PREFIX)
    return Person(identity.person_id, identity.issuer, identity.subject, name, now)


def signed_in(person: Person, identity: Identity, now: float, *, gave_refresh_token: bool) -> Person:
    if person.removed_at is not None:
        raise Forbidden(f"an admin has removed {person.name} from this router; ask one to let you back in")
    has_refresh_token = gave_refresh_token or person.has_refresh_token
    person = confirmed(person, identity, now)
    return replace(person, signed_in_at=now, refused_at=None, has_refresh_token=has_refresh_token)


def confirmed(person: Person, identity: Identity, now: float) -> Person:
    return replace(person, email=identity.email or person.email, groups=identity.groups, confirmed_at=now)


def refused(person: Person, now: float) -> Person:
    return replace(person, refused_at=now, has_refresh_token=False)


def removed(person: Person, now: float) -> Person:
    """Keeps their name and groups, which their past usage goes by."""
    if person.removed_at is not None:
        return person
    return Person(
        person.id,
        person.issuer,
        person.subject,
        person.name,
        now,
        groups=person.groups,
        removed_at=now,
        former_owners=(*person.former_owners, person.owner),
    )


def readmitted(person: Person) -> Person:
    return replace(person, removed_at=None)
