"""Turns parsed settings into models, and gives the same object again while nothing has changed. Blocking."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError
from hostler_common.spec.hub import Pin, Want
from hostler_common.spec.versions import Version, declared_identity
from hostler_node.downloads.cache import Cache
from hostler_node.models.document import ServerDocument
from hostler_node.models.fingerprints import Fingerprints
from hostler_node.models.from_document import build_server_model, locate_weights, measure_weights
from hostler_node.models.from_kcpps import build_model, measure_files, redactor_for, rule_problems
from hostler_node.models.hub_weights import with_downloaded
from hostler_node.models.kcpps import Kcpps
from hostler_node.models.model import Model
from hostler_node.models.scan import Outcome
from hostler_node.models.toolsets import Toolset, build_toolset

DECLARATION = "the declaration"  # stands where a message would name a file

Source = Kcpps | ServerDocument | Toolset
_Key = tuple[str, str]  # the name, and a declaration's version


class _Built(NamedTuple):
    source: Source
    stamps: dict[Path, tuple[int, int] | None]  # of the model's other files
    model: Model


class Builder:
    def __init__(self, config: Config, fingerprints: Fingerprints) -> None:
        self._config = config
        self._fingerprints = fingerprints
        self._cache = Cache(config)
        self._built: dict[_Key, _Built] = {}

    def keep_only(self, models: Collection[Model]) -> None:
        kept = set(models)
        self._built = {key: built for key, built in self._built.items() if built.model in kept}

    def toolset(self, name: str, file: Path, source: Toolset) -> Model:
        """Raises ConfigError or OSError."""
        known = self._unchanged((name, ""), source)
        return known or self._remember((name, ""), source, build_toolset(name, file, source, self._config))

    def model(
        self,
        name: str,
        file: Path,
        source: Kcpps | ServerDocument,
        want: Want | None,
        version: Version | None = None,
    ) -> Outcome:
        """`want` is for its `hf:` weights, and is returned until they are whole. Raises OSError."""
        config, common = self._config, source if isinstance(source, Kcpps) else source.common
        problems = rule_problems(file, common, config)
        if isinstance(want, Pin) and self._cache.is_whole(want):
            source, want = with_downloaded(source, want, self._cache.folder(want)), None
        if want is not None and not problems:
            return want
        try:
            if want is None:
                fingerprints, size = self._measure(file, source)
                if not problems:
                    return self._current(name, file, source, fingerprints, size, version)
        except ConfigError as error:
            problems += error.problems
        redactor = redactor_for(common, config)
        return [replace(problem, message=redactor.text(problem.message)) for problem in problems]

    def _measure(self, file: Path, source: Kcpps | ServerDocument) -> tuple[dict[str, list[str]], int]:
        if isinstance(source, Kcpps):
            return measure_files(file, source, self._fingerprints)
        return measure_weights(file, locate_weights(file, source), self._fingerprints)

    def _current(
        self,
        name: str,
        file: Path,
        source: Kcpps | ServerDocument,
        fingerprints: dict[str, list[str]],
        size: int,
        version: Version | None,
    ) -> Model:
        key = name, version.id if version else ""
        known = self._unchanged(key, source)
        if known and known.engine.fingerprints == fingerprints:
            return known
        if isinstance(source, Kcpps):
            model = build_model(name, file, source, fingerprints, size, self._config)
        else:
            model = build_server_model(name, file, source, fingerprints, size, self._config)
        if version is None:
            return self._remember(key, source, replace(model, created=int(file.stat().st_mtime)))
        identity = declared_identity(name)
        model = replace(model, identity=identity, facets={"declaration": identity}, created=version.created)
        return self._remember(key, source, replace(model, file=Path(DECLARATION)))

    def _unchanged(self, key: _Key, source: Source) -> Model | None:
        built = self._built.get(key)
        if built and built.source == source and built.stamps == _stamps(built.model):
            return built.model
        return None

    def _remember(self, key: _Key, source: Source, model: Model) -> Model:
        if (built := self._built.get(key)) and built.model.engine == model.engine:
            # Requests then match it without comparing fields.
            model = replace(model, engine=built.model.engine)
        self._built[key] = _Built(source, _stamps(model), model)
        return model


def _stamps(model: Model) -> dict[Path, tuple[int, int] | None]:
    stamps: dict[Path, tuple[int, int] | None] = dict.fromkeys(model.other_files)
    for file in model.other_files:
        with suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_ctime_ns, status.st_size
    return stamps
