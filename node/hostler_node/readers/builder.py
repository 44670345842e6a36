"""Turns parsed settings into models, and gives the same object again while nothing has changed. It blocks."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.hub import DownloadTarget, Pin
from hostler_common.spec.model_spec import ModelSpec
from hostler_common.spec.versions import Version, declared_identity
from hostler_mcp.redaction import Redactor
from hostler_node.downloads.cache import Cache
from hostler_node.models.model import EngineModel, Model
from hostler_node.models.scan import Outcome
from hostler_node.readers.assemble import (
    Measured,
    build_model,
    locate,
    measure,
    rule_problems,
    secrets_in_spec,
    with_config_flags,
)
from hostler_node.readers.contents import ContentsReader
from hostler_node.readers.fingerprints import Fingerprints
from hostler_node.readers.hashes import FileHashes
from hostler_node.readers.toolsets import Toolset, build_toolset

DECLARATION = "the declaration"  # stands where a message would name a file

_Source = tuple[ModelSpec, Measured] | Toolset
_Key = tuple[str, str]  # the name, and a declaration's version


class _Built(NamedTuple):
    source: _Source
    stamps: dict[Path, tuple[int, int] | None]  # of the model's other files
    model: Model


class Builder:
    def __init__(self, config: Config, fingerprints: Fingerprints, hashes: FileHashes) -> None:
        self._config = config
        self._fingerprints = fingerprints
        self._hashes = hashes
        self._cache = Cache(config)
        self._built: dict[_Key, _Built] = {}

    def keep_only(self, models: Collection[Model]) -> None:
        kept = set(models)
        self._built = {key: built for key, built in self._built.items() if built.model in kept}

    def toolset(self, name: str, file: Path, source: Toolset) -> Model:
        """Returns the model for a toolset. Raises ConfigError or OSError."""
        known = self._unchanged((name, ""), source)
        return known or self._remember((name, ""), source, build_toolset(name, file, source, self._config))

    def model(self, spec: ModelSpec, want: DownloadTarget | None, version: Version | None = None) -> Outcome:
        """`want` is for its `hf:` weights, and is returned until they are whole. Raises OSError."""
        problems: list[Problem] = []
        from_hub = {}
        try:
            problems += rule_problems(spec := with_config_flags(spec), self._config)
            if isinstance(want, Pin) and self._cache.is_whole(want):
                folder = self._cache.folder(want)
                from_hub = {folder / file.path: file.hash for file in want.files if file.has_sha256}
                spec, want = spec.with_downloaded(want, folder), None
            if want is not None and not problems:
                return want
            if want is None:
                measured = measure(spec := locate(spec), self._fingerprints)
                if not problems:
                    return self._current(spec, measured, version, from_hub)
        except ConfigError as error:
            problems += error.problems
        redactor = Redactor(secrets_in_spec(spec, self._config))
        return [replace(problem, message=redactor.text(problem.message)) for problem in problems]

    def _current(
        self, spec: ModelSpec, measured: Measured, version: Version | None, from_hub: Mapping[Path, str]
    ) -> Model:
        key, source = (spec.name, version.id if version else ""), (spec, measured)
        known = self._unchanged(key, source)
        model = known or self._build(spec, measured, version)
        if isinstance(model, EngineModel):
            folder = self._config.models.config_dir
            contents = ContentsReader(model, folder, self._fingerprints, self._hashes, from_hub).read()
            if contents != model.contents:
                model = replace(
                    model, contents=contents, backend=replace(model.backend, edition=contents.edition)
                )
        return model if model is known else self._remember(key, source, model)

    def _build(self, spec: ModelSpec, measured: Measured, version: Version | None) -> Model:
        model = build_model(spec, measured, self._config)
        if version is None:
            return replace(model, created=int(model.file.stat().st_mtime))
        identity = declared_identity(spec.name)
        model = replace(model, identity=identity, identity_parts={"declaration": identity})
        return replace(model, created=version.created, version=version.id, file=Path(DECLARATION))

    def _unchanged(self, key: _Key, source: _Source) -> Model | None:
        built = self._built.get(key)
        if built and built.source == source and built.stamps == _stamps(built.model):
            return built.model
        return None

    def _remember(self, key: _Key, source: _Source, model: Model) -> Model:
        earlier = self._built[key].model if key in self._built else None
        if (
            isinstance(earlier, EngineModel)
            and isinstance(model, EngineModel)
            and earlier.backend == model.backend
        ):
            # Requests then match it without comparing fields.
            model = replace(model, backend=earlier.backend)
        self._built[key] = _Built(source, _stamps(model), model)
        return model


def _stamps(model: Model) -> dict[Path, tuple[int, int] | None]:
    stamps: dict[Path, tuple[int, int] | None] = dict.fromkeys(model.other_files)
    for file in model.other_files:
        with suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_ctime_ns, status.st_size
    return stamps
