"""Adds to a scan the models that masters have declared. It blocks."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.document import document_of
from hostler_common.spec.hub import Pin
from hostler_common.spec.model_spec import ModelSpec
from hostler_common.spec.versions import Version
from hostler_node.engines.registry import ENGINES
from hostler_node.models.model import Model
from hostler_node.models.scan import Outcome, Scan
from hostler_node.readers.builder import DECLARATION, Builder
from hostler_node.readers.fingerprints import Fingerprints
from hostler_node.readers.hashes import FileHashes


class Declared(NamedTuple):
    offered: Version | None
    wanted: Version | None  # it is prepared beside the one that is offered


class DeclaredModels:
    def __init__(self, config: Config, fingerprints: Fingerprints, hashes: FileHashes) -> None:
        self._config = config
        self._builder = Builder(config, fingerprints, hashes)
        self._parsed: dict[tuple[str, str], ModelSpec] = {}

    def add_to(self, scan: Scan, declared: Mapping[str, Declared]) -> None:
        scan.clashes = declared.keys() & {*scan.models, *scan.broken, *scan.downloads}
        for name in sorted(declared.keys() - scan.clashes):
            offered, wanted = declared[name]
            for version in filter(None, (offered, wanted)):
                if (name, version.id) not in scan.versions:
                    outcome = self._read(name, version, is_offered=version is offered)
                    scan.versions[name, version.id] = outcome
                    if isinstance(outcome, Pin):
                        scan.downloads[name] = outcome  # of two, the wanted one
            outcome = scan.versions[name, offered.id] if offered else ""
            if isinstance(outcome, Model):
                scan.models[name] = outcome
            elif isinstance(outcome, list):
                scan.broken[name] = outcome
        self._parsed = {key: parsed for key, parsed in self._parsed.items() if key in scan.versions}
        self._builder.keep_only([each for each in scan.versions.values() if isinstance(each, Model)])

    def _read(self, name: str, version: Version, *, is_offered: bool) -> Outcome | str:
        file = self._config.models.config_dir / name
        try:
            spec = self._parse(name, version, file)
            # So that a host downloads nothing that it could never run.
            if not is_offered and (missing := ENGINES[spec.engine].missing_program(spec, self._config)):
                return missing.message if missing.file == str(file) else str(missing)
            outcome = self._builder.model(spec, version.pin, version)
        except ConfigError as error:
            outcome = error.problems
        except OSError as error:
            outcome = [Problem("", "weights", f"cannot be read ({error.strerror})")]
        if isinstance(outcome, list):
            return [replace(problem, file=DECLARATION) for problem in outcome]
        return outcome

    def _parse(self, name: str, version: Version, file: Path) -> ModelSpec:
        if (name, version.id) not in self._parsed:
            document = document_of(version.document, DECLARATION)
            reference, pin = document.reference, version.pin
            if (pin or reference) and not (pin and reference and pin.is_for(reference)):
                raise ConfigError([Problem("", "weights", "are not those that were pinned; apply it again")])
            self._parsed[name, version.id] = document.to_spec(name, file)
        return self._parsed[name, version.id]
