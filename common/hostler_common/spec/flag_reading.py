"""Reads into a ModelSpec the flags that bear on files, context, memory, devices or listening. No I/O.

A flag in `args` wins over the file's key, as it comes later on the command line. One in a variable or in an
engine's config file loses to the key, for the same reason. The loser is reported either way.
"""

from dataclasses import replace
from math import prod
from typing import Any

from hostler_common.config.paths import resolve_path
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec import engine_flags
from hostler_common.spec.flags import Flag, Flags, Meaning, parse_count, words_of
from hostler_common.spec.hub_names import names_hub
from hostler_common.spec.model_spec import ModelSpec, Placement, is_url

_FILES = (Meaning.MODEL, Meaning.EMBEDDER, Meaning.PROJECTOR, Meaning.DRAFT, Meaning.CHAT_TEMPLATE)
_UNUSED = {
    Meaning.NAME: "a model is named by its file, and models.aliases on the master gives it other names",
    Meaning.KEY: "each backend has a random key, and clients get theirs from `hostler key add`",
    Meaning.ADDRESS: "each backend has a private address, and clients use the master's server.bind",
    Meaning.LISTENER: "only the node reaches a backend; clients use the master's server.bind and server.tls",
    Meaning.DEVICE_NUMBERS: "a backend sees only the GPUs that it is given, from the node's backend.gpus",
}
_OVERRIDDEN = (Meaning.NAME, Meaning.ADDRESS)  # Hostler's own command line has these.
_REMOVED = {*_FILES, *_UNUSED, Meaning.HUB_MODEL, Meaning.HUB_FILE, Meaning.CONTEXT, Meaning.SLOTS}


def read_flags(spec: ModelSpec) -> ModelSpec:
    """Returns the spec with what its flags say. Raises ConfigError with every flag that cannot be used."""
    return _Reader(spec).read() if spec.engine and (spec.args or spec.env) else spec


def unusable_flags(flags: Flags) -> list[str]:
    """Describes the flags that no model can be given, for arguments that apply to all of a node's models."""
    unusable = (flag for flag in flags if flag.meaning in (Meaning.KEY, Meaning.LISTENER))
    return [f"remove {flag.name}: {_UNUSED[flag.meaning]}" for flag in unusable]


class _Reader:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._flags = spec.flags
        self._syntax, _ = engine_flags.find_syntax(spec.engine, spec.args)
        self._is_ours = engine_flags.is_started_by_hostler(spec.engine)
        self._problems: list[Problem] = []
        self._warnings = list(spec.origin.warnings)
        self._keys = dict(spec.origin.keys)
        self._before = dict(spec.origin.before_flags)

    def read(self) -> ModelSpec:
        spec = replace(
            self._spec,
            context=self._count(Meaning.CONTEXT, self._spec.context),
            slots=self._count(Meaning.SLOTS, self._spec.slots),
            placement=self._placement(),
        )
        if self._is_ours:  # A `command` stays as it is written, and its paths may lie in a container.
            self._report_unused()
            kept = [flag for flag in self._flags if not self._is_removed(flag)]
            spec = replace(spec, weights=replace(spec.weights, **self._files()), args=words_of(kept))
        if self._problems:
            raise ConfigError(self._problems)
        warnings = list(dict.fromkeys(self._warnings))
        return replace(
            spec, origin=replace(spec.origin, keys=self._keys, warnings=warnings, before_flags=self._before)
        )

    def _is_removed(self, flag: Flag) -> bool:
        # With no GPU, nothing is reserved that the fraction could be worked out from again.
        is_reserved = flag.meaning is Meaning.MEMORY_FRACTION and self._spec.placement.gpus != 0
        return flag.meaning in _REMOVED or is_reserved or flag == self._positional_model()

    def _problem(self, flag: Flag, message: str) -> Problem:
        return self._spec.origin.problem(self._place(flag), f"{flag.name} {message}")

    def _place(self, flag: Flag) -> str:
        return "args" if flag.words or flag in self._spec.config_flags else "env"

    def _last(self, meaning: Meaning) -> Flag | None:
        return next((flag for flag in reversed(self._flags) if flag.meaning is meaning), None)

    def _choose(self, field: str, flag: Flag, from_key: Any, from_flag: Any) -> Any:
        """Returns the value that counts, and reports the other if the file gives two."""
        key = self._spec.origin.key(field)
        if from_key == from_flag:
            return from_key
        if from_key and not flag.words:
            self._warnings.append(self._problem(flag, f"is not used, as {key} is set; remove one of the two"))
            return from_key
        if from_key and (self._is_ours or field != "context"):  # A document reports that one itself.
            message = f"is not used, as {flag.name} is given too; remove one of the two"
            self._warnings.append(self._spec.origin.problem(field, message))
        self._before.setdefault(field, from_key)
        self._keys[field] = f"{self._spec.origin.key(self._place(flag))}: {flag.name}"
        return from_flag

    def _number(self, flag: Flag) -> int | None:
        number = -1 if flag.value == "auto" else parse_count(flag.value)
        if number is None and self._is_ours and flag.words:  # Any other may hold a placeholder or a variable.
            self._problems.append(self._problem(flag, "must be followed by a whole number"))
        return number

    def _count(self, meaning: Meaning, from_key: int) -> int:
        if (flag := self._last(meaning)) is None or (number := self._number(flag)) is None:
            return from_key
        if meaning is Meaning.SLOTS and from_key and not self._is_ours:
            return from_key  # For a `command`, the key says how many requests the node may send.
        lowest = -1 if meaning is Meaning.CONTEXT else 0  # With -1, vLLM takes the longest context that fits.
        chosen: int = self._choose(meaning.value, flag, from_key, max(number, lowest))
        return chosen

    def _placement(self) -> Placement:
        placement, flags = self._spec.placement, self._flags
        devices = self._devices() or int(engine_flags.uses_one_device(flags))
        cpu_only = placement.cpu_only or engine_flags.stays_on_cpu(flags)
        placement = replace(placement, devices=devices, cpu_only=cpu_only)
        if placement.gpus == 0 or not (fraction := self._fraction()):
            return placement
        return replace(placement, fraction=fraction, share=min(fraction / self._syntax.fraction_of_use, 1))

    def _devices(self) -> int:
        factors = self._flags.meaning(Meaning.PARALLELISM)
        if engine_flags.shares_gpus_between_replicas(self._flags):
            factors = [flag for flag in factors if not flag.name.startswith("--dp")]
        numbers = [self._number(flag) for flag in (*factors, *self._flags.meaning(Meaning.HOSTS))]
        if not factors or None in numbers:
            return 0
        counts = [max(number or 1, 1) for number in numbers]
        self._keys["devices"] = f"{self._spec.origin.key('args')}: {factors[0].name}"
        return max(prod(counts[: len(factors)]) // prod(counts[len(factors) :]), 1)

    def _fraction(self) -> float:
        placement = self._spec.placement
        has_share = placement.gpus != "auto" and placement.gpus < 1
        key, is_sized = "gpus" if has_share else "memory", has_share or placement.memory is not None
        if (flag := self._last(Meaning.MEMORY_FRACTION)) is None:
            # A command that starts such an engine takes that much, whatever its weights need.
            return 0 if self._is_ours or is_sized else self._syntax.usual_fraction
        try:
            fraction = float(flag.value)
        except ValueError:
            fraction = 0
        if not 0 < fraction <= 1:
            if self._is_ours:
                self._problems.append(self._problem(flag, "must be followed by a number from 0 to 1"))
            return 0
        return fraction if self._choose(key, flag, is_sized or bool(placement.fraction), None) is None else 0

    def _report_unused(self) -> None:
        for flag in self._flags:
            if flag.meaning is Meaning.OTHER_SOURCE:
                remedy = f"name the model in {self._spec.origin.key('model')}, and other files by their paths"
                self._problems.append(self._problem(flag, f"loads what Hostler cannot see; {remedy}"))
            elif flag.meaning in _UNUSED and (flag.words or flag.meaning in _OVERRIDDEN):
                self._warnings.append(self._problem(flag, f"is not used: {_UNUSED[flag.meaning]}; remove it"))
            elif flag.meaning in _UNUSED:
                self._problems.append(self._problem(flag, f"must be removed: {_UNUSED[flag.meaning]}"))

    def _positional_model(self) -> Flag | None:
        """Returns the `serve MODEL` with which a line for vLLM or SGLang begins."""
        first = next((flag for flag in self._flags if not flag.name), None)
        return first if first and first.value == "serve" else None

    def _files(self) -> dict[str, Any]:
        flags = {meaning: self._last(meaning) for meaning in _FILES}
        if repository := self._last(Meaning.HUB_MODEL):
            file = self._last(Meaning.HUB_FILE)
            name = f"{repository.value.partition(':')[0]}/{file.value}" if file else repository.value
            flags[Meaning.MODEL] = repository._replace(values=(f"hf:{name}",))
        elif (leading := self._positional_model()) and leading.values[1:]:
            flags[Meaning.MODEL] = leading._replace(name="serve", values=leading.values[1:])
        return {meaning.value: self._file(meaning.value, flag) for meaning, flag in flags.items() if flag}

    def _file(self, field: str, flag: Flag) -> str:
        origin, from_key = self._spec.origin, getattr(self._spec.weights, field)
        try:
            if not flag.value:
                raise ValueError("it names no file")
            location = self._location(flag.value)
            if from_key and flag.words and location != self._location(from_key):
                raise ValueError(f"{origin.key(field)} names another file; keep one of the two")
        except ValueError as error:
            self._problems.append(self._problem(flag, f"cannot be used: {error}"))
            return ""
        if from_key and location == self._location(from_key):
            return str(from_key)
        # The engine decides whether a model's name is a path, as it may be one on the hub.
        is_left = field == "model" and self._spec.weights.is_any_kind
        return str(self._choose(field, flag, from_key, flag.value if is_left else location))

    def _location(self, text: str) -> str:
        is_remote = is_url(text) or names_hub(text)
        return text if is_remote else str(resolve_path(text, self._spec.origin.file.parent))
