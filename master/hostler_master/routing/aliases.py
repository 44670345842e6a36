"""Gives the models that a name in `models.aliases`, or one with Ollama's tag, stands for. No I/O."""

from collections.abc import Sequence

from hostler_common.config.settings import Models
from hostler_common.patterns import matches
from hostler_master.accounts.caller import Caller
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.resolver import not_found

TAG = ":latest"
MAX_MATCHED_NAME = 256


class Aliases:
    """An alias wins over a model of the same name, so that no node's new file can take its clients.

    One with a `*` is a pattern, and takes only the names that are no model's. The longest pattern wins.
    """

    def __init__(self, settings: Models, ledger_cache: LedgerCache) -> None:
        self._settings = settings
        self._ledger_cache = ledger_cache

    def visible_to(self, caller: Caller) -> dict[str, list[str]]:
        seen = {name: self._seen(ids, caller) for name, ids in self._settings.aliases.items()}
        return {name: ids for name, ids in seen.items() if ids}

    def names(self) -> list[str]:
        """Returns the aliases that a listing can offer, which a pattern is not."""
        return [name for name in self._settings.aliases if "*" not in name]

    def look_up(self, name: str, caller: Caller) -> list[str] | None:
        """Returns all the models of the alias that takes this name, if any does."""
        aliases = self._settings.aliases
        if name in aliases or not aliases or len(name) > MAX_MATCHED_NAME:
            return aliases.get(name)
        # A model that the key may not see must count as absent, or its name could be found out.
        if name in self._ledger_cache.by_id and caller.sees(self._ledger_cache.own_id(name)):
            return None
        fitting = [pattern for pattern in aliases if "*" in pattern and matches((pattern,), name)]
        return aliases[max(fitting, key=len)] if fitting else None

    def models_of(self, name: str, caller: Caller) -> Sequence[str]:
        """Returns the public IDs of an alias that the key may use, in order. Any other name has none."""
        if (ids := self.look_up(name, caller)) is None:
            return ()
        if not (seen := self._seen(ids, caller)):
            raise not_found(name)
        return seen

    def first(self, name: str, caller: Caller) -> str:
        """Resolves an alias to its first model, for the admin routes and for tools, which never fall back."""
        if (ids := self.look_up(name, caller)) is None:
            return name
        if not self._seen(ids[:1], caller):
            raise not_found(name)
        return ids[0]

    def own_id(self, public_id: str) -> str:
        return self._ledger_cache.own_id(public_id)

    def tagged(self, name: str) -> str:
        """Returns a name as Ollama would list it, with a tag."""
        return name if ":" in name or self._is_taken(name + TAG) else name + TAG

    def untagged(self, name: str) -> str:
        """Removes Ollama's tag, unless a model or an alias really has it in its name."""
        return name.removesuffix(TAG) if name.endswith(TAG) and not self._is_taken(name) else name

    def _is_taken(self, name: str) -> bool:
        return name in self._settings.aliases or name in self._ledger_cache.by_id

    def _seen(self, ids: list[str], caller: Caller) -> list[str]:
        return [public_id for public_id in ids if caller.sees(self._ledger_cache.own_id(public_id))]
