"""Reads the folder of `.kcpps`, `.model.yaml` and `.mcp.json` files into models. Blocking."""

import errno
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_node.models.document import SUFFIXES as DOCUMENT_SUFFIXES
from hostler_node.models.document import ServerDocument, parse_document
from hostler_node.models.fingerprints import Fingerprints
from hostler_node.models.from_document import build_server_model, locate_weights, measure_weights
from hostler_node.models.from_kcpps import build_model, measure_files, redactor_for, rule_problems
from hostler_node.models.kcpps import MAX_FILE_BYTES, SUFFIXES, Kcpps, parse_kcpps
from hostler_node.models.model import Model
from hostler_node.models.server_setup import missing_programs
from hostler_node.models.toolsets import SUFFIX as TOOLSET_SUFFIX
from hostler_node.models.toolsets import Toolset, build_toolset, missing_toolsets, parse_toolset
from hostler_node.system.private_files import state_dir
from mcp_tool_router._servers.definition import Finding

MAX_MODELS = 2000
SAVE_SECONDS = 0.25

_CLIENTS_FILE = re.compile(r"\.?mcp\.json|[^.].*mcp.*\.json[c5]?|claude_desktop_config\.json", re.IGNORECASE)
_OTHER_YAML = re.compile(r"[^.~].*\.ya?ml(\.txt)?", re.IGNORECASE)

Source = Kcpps | ServerDocument | Toolset

_PARSERS: dict[str, Callable[[bytes, Path], Source]] = {
    **dict.fromkeys(SUFFIXES, parse_kcpps),
    **dict.fromkeys(DOCUMENT_SUFFIXES, parse_document),
    TOOLSET_SUFFIX: parse_toolset,
}


class _Built(NamedTuple):
    source: Source
    stamps: dict[Path, tuple[int, int] | None]  # of the model's other files
    model: Model


@dataclass
class Scan:
    models: dict[str, Model] = field(default_factory=dict)
    broken: dict[str, list[Problem]] = field(default_factory=dict)
    kept: dict[str, list[Problem]] = field(default_factory=dict)  # broken, but still among `models`
    # These two change with the host, and with no edit to a model.
    missing_programs: dict[str, list[Finding]] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # why, for each file that looks like a model or a toolset

    def findings(self, name: str) -> list[Finding]:
        """What is wrong with a usable model's tools, as far as that shows without starting a server."""
        model = self.models[name]
        found = [
            *model.tools.findings,
            *self.missing_programs.get(name, []),
            *missing_toolsets(model, self.models),
        ]
        return [replace(finding, message=model.redactor.text(finding.message)) for finding in found]

    def error(self, name: str) -> str:
        """Empty if nothing is wrong with its files."""
        text = "; ".join(map(str, self.broken.get(name) or self.kept.get(name, [])))[:1000]
        return f"{text}; it serves with its last good settings meanwhile" if name in self.kept else text

    def with_problems(self, problems: Mapping[str, list[Problem]], in_use: Mapping[str, Model]) -> "Scan":
        """These models are broken too. A broken one that is in use stays as it is in `in_use`."""
        broken = {**self.broken, **problems, **self.kept}
        kept = {name: broken.pop(name) for name in broken.keys() & in_use.keys()}
        models = {name: model for name, model in self.models.items() if name not in broken}
        return replace(self, models=models | {name: in_use[name] for name in kept}, broken=broken, kept=kept)

    def warnings(self) -> list[str]:
        groups = defaultdict(list)
        for name in sorted([*self.models, *self.broken]):
            groups[name.casefold()].append(name)
        twins = (" and ".join(names) for names in groups.values() if len(names) > 1)
        collisions = [f"{names} would collide on a case-insensitive disk; rename one" for names in twins]
        return collisions + self.unread


class ModelFolder:
    """Owns the caches that make a scan cheap when little has changed. One scan runs at a time."""

    def __init__(self, config: Config, sleep: Callable[[float], object] = time.sleep) -> None:
        self._config = config
        self._sleep = sleep
        self.fingerprints = Fingerprints(state_dir(config) / "fingerprints.json")
        self._parsed: dict[Path, tuple[bytes, Source | list[Problem]]] = {}
        self._built: dict[str, _Built] = {}

    def scan(self) -> Scan:
        """An unchanged model stays the same object. Raises ConfigError if the folder is unreadable."""
        scan = self._scan_once()
        if self._built.keys() - scan.models.keys():
            # An editor empties or renames a file while it saves it. That must not unload the model.
            self._sleep(SAVE_SECONDS)
            scan = self._scan_once()
        self._built = {name: self._built[name] for name in scan.models}
        return scan

    def _scan_once(self) -> Scan:
        scan = Scan()
        files = self._list_files(scan.unread)
        self._parsed = {path: parsed for path, parsed in self._parsed.items() if _name(path) in files}
        if self._built:
            results = list(map(self._read, files, files.values()))
        else:
            with ThreadPoolExecutor(8) as pool:  # the first scan mostly waits for disks
                results = list(pool.map(self._read, files, files.values()))
        folder = self._config.models.config_dir
        programs: dict[object, tuple[str, str] | None] = {}
        for name, result in zip(files, results, strict=True):
            if not isinstance(result, Model):
                scan.broken[name] = result
                continue
            scan.models[name] = result
            if missing := list(missing_programs(result.tools.servers.values(), folder, programs)):
                scan.missing_programs[name] = missing
        return scan

    def _list_files(self, unread: list[str]) -> dict[str, list[Path]]:
        folder = self._config.models.config_dir
        files = defaultdict(list)
        try:
            for name in filter(str.isprintable, sorted(os.listdir(folder))):
                if _suffix(name) and not name.startswith((".", "~$")):
                    files[_name(folder / name)].append(folder / name)
                elif _CLIENTS_FILE.fullmatch(name):
                    unread.append(f"{folder / name} is not read; to serve it, name it NAME{TOOLSET_SUFFIX}")
                elif _OTHER_YAML.fullmatch(name) and name != self._config.file.name:
                    unread.append(f"{folder / name} is not read; if it is a model, name it NAME.model.yaml")
        except OSError as error:
            message = f"cannot read {folder} ({error.strerror}); create the folder or correct the path"
        else:
            for paths in files.values():  # a model must not break because its servers are saved beside it
                if len(paths) == 2 and sum(map(_is_toolset, paths)) == 1:
                    paths.sort(key=_is_toolset)
                    unread.append(f"{paths.pop()} is not read, as {paths[0].name} has that ID; rename it")
            if len(files) <= MAX_MODELS:
                return files
            message = f"{folder} holds more than {MAX_MODELS} models; split them between nodes"
        raise ConfigError([Problem(str(self._config.file), "models.config_dir", message)])

    def _read(self, name: str, paths: list[Path]) -> Model | list[Problem]:
        file = paths[0]
        if len(paths) > 1:
            return [Problem(str(file), "", f"{paths[1].name} gives the same model ID; rename one")]
        try:
            source = self._parse(file)
            if not isinstance(source, Toolset):
                return self._read_model(name, file, source)
            if known := self._unchanged(name, source):
                return known
            return self._remember(source, build_toolset(name, file, source, self._config))
        except ConfigError as error:
            return error.problems
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # no fault of this file's, so the scan is void
                raise ConfigError([Problem(str(file), "", f"cannot be read ({error.strerror})")]) from error
            return [Problem(str(file), "", f"cannot be read ({error.strerror}); check the file")]

    def _read_model(self, name: str, file: Path, source: Kcpps | ServerDocument) -> Model | list[Problem]:
        config, common = self._config, source if isinstance(source, Kcpps) else source.common
        problems = rule_problems(file, common, config)
        try:
            if isinstance(source, Kcpps):
                fingerprints, size = measure_files(file, source, self.fingerprints)
                build = partial(build_model, name, file, source)
            else:
                fingerprints, size = measure_weights(file, locate_weights(file, source), self.fingerprints)
                build = partial(build_server_model, name, file, source)
            if not problems:
                known = self._unchanged(name, source)
                if known and known.engine.fingerprints == fingerprints:
                    return known
                return self._remember(source, build(fingerprints, size, config))
        except ConfigError as error:
            problems += error.problems
        redactor = redactor_for(common, config)
        return [replace(problem, message=redactor.text(problem.message)) for problem in problems]

    def _unchanged(self, name: str, source: Source) -> Model | None:
        built = self._built.get(name)
        if built and built.source == source and built.stamps == _stamps(built.model):
            return built.model
        return None

    def _remember(self, source: Source, model: Model) -> Model:
        if (built := self._built.get(model.name)) and built.model.engine == model.engine:
            # Requests then match it without comparing fields.
            model = replace(model, engine=built.model.engine)
        self._built[model.name] = _Built(source, _stamps(model), model)
        return model

    def _parse(self, file: Path) -> Source:
        """A failure is cached too, as a file with comments is slow to parse."""
        if not file.is_file():
            raise OSError(0, "Not a regular file")
        with file.open("rb") as handle:
            data = handle.read(min(os.fstat(handle.fileno()).st_size, MAX_FILE_BYTES) + 1)
        if file not in self._parsed or self._parsed[file][0] != data:
            try:
                self._parsed[file] = (data, _PARSERS[_suffix(file.name)](data, file))
            except ConfigError as error:
                self._parsed[file] = (data, error.problems)
        parsed = self._parsed[file][1]
        if isinstance(parsed, list):
            raise ConfigError(parsed)
        return parsed


def _is_toolset(file: Path) -> bool:
    return file.name.lower().endswith(TOOLSET_SUFFIX)


def _name(file: Path) -> str:
    return file.name[: -len(_suffix(file.name))]


def _suffix(name: str) -> str:
    return next((suffix for suffix in _PARSERS if name.lower().endswith(suffix)), "")


def _stamps(model: Model) -> dict[Path, tuple[int, int] | None]:
    stamps: dict[Path, tuple[int, int] | None] = dict.fromkeys(model.other_files)
    for file in model.other_files:
        with suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_ctime_ns, status.st_size
    return stamps
