"""What the `hf:` names in a node's own files have been resolved to. It blocks."""

import logging

import msgspec

from hostler_common.config.private_files import state_dir, write_private_json
from hostler_common.config.settings import Config
from hostler_common.spec.hub import DownloadTarget, Pin, Reference

log = logging.getLogger("hostler.node")


class OwnPins:
    """A name is resolved once, so a model keeps its bytes and its ID through restarts, and needs no hub."""

    def __init__(self, config: Config) -> None:
        self._file = state_dir(config) / "pins.json"
        try:
            self._pins = dict(msgspec.json.decode(self._file.read_bytes(), type=list[tuple[Reference, Pin]]))
        except (OSError, ValueError):
            self._pins = {}
        self._saved = dict(self._pins)
        self._pins = {reference: pin for reference, pin in self._pins.items() if pin.is_for(reference)}
        self._used: set[Reference] = set()

    def want(self, reference: Reference) -> DownloadTarget:
        if reference not in self._pins:
            # A flag has asked for further files, which must come from the commit that the weights have.
            same = (known for known in self._pins.copy() if known.weights == reference.weights)
            if earlier := next(same, None):
                self._used.add(earlier)
                reference = msgspec.structs.replace(reference, revision=self._pins[earlier].commit)
        self._used.add(reference)
        return self._pins.get(reference, reference)

    def add(self, reference: Reference, pin: Pin) -> None:
        """Adds a pin. It may be called during a scan, from another thread."""
        self._pins[reference] = pin

    def save(self, *, may_forget: bool) -> list[Pin]:
        """Saves and returns the pins after a scan. `may_forget` drops those that no file names."""
        used, self._used = self._used, set()
        for reference in self._pins.copy().keys() - used if may_forget else ():
            del self._pins[reference]
        if (pins := self._pins.copy()) != self._saved:
            self._saved = pins
            try:
                write_private_json(self._file, msgspec.to_builtins(list(pins.items())))
            except OSError as error:
                log.warning("cannot remember the hub's revisions in %s: %s", self._file, error.strerror)
        return list(pins.values())
