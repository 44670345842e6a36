"""Reads the folder of `.kcpps`, `.model.yaml` and `.mcp.json` files into models. It blocks."""

import errno
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hostler_common.config.private_files import state_dir
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.document import SUFFIXES as DOCUMENT_SUFFIXES
from hostler_common.spec.document import read_document
from hostler_common.spec.model_spec import ModelSpec
from hostler_node.downloads.own_pins import OwnPins
from hostler_node.models.model import Model
from hostler_node.models.scan import TOOLSET_SUFFIX, Outcome, Scan
from hostler_node.readers.builder import Builder
from hostler_node.readers.fingerprints import Fingerprints
from hostler_node.readers.hashes import FileHashes
from hostler_node.readers.kcpps import MAX_FILE_BYTES, SUFFIXES, read_kcpps
from hostler_node.readers.saved_headers import SavedHeaders
from hostler_node.readers.server_setup import missing_programs
from hostler_node.readers.toolsets import Toolset, parse_toolset

MAX_MODELS = 2000
SAVE_SECONDS = 0.25

_CLIENTS_FILE = re.compile(r"\.?mcp\.json|[^.].*mcp.*\.json[c5]?|claude_desktop_config\.json", re.IGNORECASE)
_OTHER_YAML = re.compile(r"[^.~].*\.ya?ml(\.txt)?", re.IGNORECASE)

_SUFFIXES = (*SUFFIXES, *DOCUMENT_SUFFIXES, TOOLSET_SUFFIX)


class ModelFolder:
    """Owns the caches that make a scan cheap when little has changed. One scan runs at a time."""

    def __init__(self, config: Config, sleep: Callable[[float], object] = time.sleep) -> None:
        self._config = config
        self._sleep = sleep
        self.fingerprints = Fingerprints(state_dir(config) / "fingerprints.json")
        self.headers = SavedHeaders(state_dir(config) / "headers.msgpack")
        self.hashes = FileHashes(config)
        self.pins = OwnPins(config)
        self._builder = Builder(config, self.fingerprints, self.hashes)
        self._usable: set[str] = set()
        self._parsed: dict[Path, tuple[bytes, ModelSpec | Toolset | list[Problem]]] = {}

    def scan(self) -> Scan:
        """Reads the folder, or raises ConfigError. An unchanged model stays the same object."""
        scan = self._scan_once()
        if self._usable - {*scan.models, *scan.downloads}:
            # An editor empties or renames a file while it saves it. That must not unload the model.
            self._sleep(SAVE_SECONDS)
            scan = self._scan_once()
        self._usable = {*scan.models, *scan.downloads}
        self._builder.keep_only(scan.models.values())
        return scan

    @property
    def specs(self) -> list[ModelSpec]:
        """The specs of all files that could be parsed, whether or not their weights are there."""
        return [source for _, source in self._parsed.values() if isinstance(source, ModelSpec)]

    def _scan_once(self) -> Scan:
        scan = Scan()
        files = self._list_files(scan.unread)
        self._parsed = {path: parsed for path, parsed in self._parsed.items() if _name(path) in files}
        if self._usable:
            results = list(map(self._read, files, files.values()))
        else:
            with ThreadPoolExecutor(8) as pool:  # the first scan mostly waits for disks
                results = list(pool.map(self._read, files, files.values()))
        folder = self._config.models.config_dir
        programs: dict[object, tuple[str, str] | None] = {}
        for name, result in zip(files, results, strict=True):
            if isinstance(result, list):
                scan.broken[name] = result
            elif not isinstance(result, Model):
                scan.downloads[name] = result
            else:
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

    def _read(self, name: str, paths: list[Path]) -> Outcome:
        file = paths[0]
        if len(paths) > 1:
            return [Problem(str(file), "", f"{paths[1].name} gives the same model ID; rename one")]
        try:
            source = self._parse(file)
            if isinstance(source, Toolset):
                return self._builder.toolset(name, file, source)
            reference = source.reference
            return self._builder.model(source, reference and self.pins.want(reference))
        except ConfigError as error:
            return error.problems
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # no fault of this file's, so the scan is void
                raise ConfigError([Problem(str(file), "", f"cannot be read ({error.strerror})")]) from error
            return [Problem(str(file), "", f"cannot be read ({error.strerror}); check the file")]

    def _parse(self, file: Path) -> ModelSpec | Toolset:
        """Parses a file whose bytes have changed. A failure is cached too, as comments are slow to parse."""
        if not file.is_file():
            raise OSError(0, "Not a regular file")
        with file.open("rb") as handle:
            data = handle.read(min(os.fstat(handle.fileno()).st_size, MAX_FILE_BYTES) + 1)
        if file not in self._parsed or self._parsed[file][0] != data:
            try:
                self._parsed[file] = (data, self._decode(data, file))
            except ConfigError as error:
                self._parsed[file] = (data, error.problems)
        parsed = self._parsed[file][1]
        if isinstance(parsed, list):
            raise ConfigError(parsed)
        return parsed

    def _decode(self, data: bytes, file: Path) -> ModelSpec | Toolset:
        if _is_toolset(file):
            return parse_toolset(data, file)
        if _suffix(file.name) in DOCUMENT_SUFFIXES:
            return read_document(data, str(file)).to_spec(_name(file), file)
        return read_kcpps(data, _name(file), file, self._config)


def _is_toolset(file: Path) -> bool:
    return file.name.lower().endswith(TOOLSET_SUFFIX)


def _name(file: Path) -> str:
    return file.name[: -len(_suffix(file.name))]


def _suffix(name: str) -> str:
    return next((suffix for suffix in _SUFFIXES if name.lower().endswith(suffix)), "")
