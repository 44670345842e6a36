"""Reads the folder of `.kcpps` files into models. Blocking: the node calls it from a thread."""

import errno
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_node.models.fingerprints import Fingerprints
from hostler_node.models.from_kcpps import build_model, measure_files, redactor_for, rule_problems
from hostler_node.models.kcpps import MAX_FILE_BYTES, SUFFIXES, Kcpps, parse_kcpps
from hostler_node.models.model import Model
from hostler_node.system.private_files import state_dir

MAX_MODELS = 2000
SAVE_SECONDS = 0.25


@dataclass
class Scan:
    models: dict[str, Model] = field(default_factory=dict)
    broken: dict[str, list[Problem]] = field(default_factory=dict)
    kept: dict[str, list[Problem]] = field(default_factory=dict)  # broken, but still among `models`

    def error(self, name: str) -> str:
        """Empty if nothing is wrong with its files."""
        text = "; ".join(map(str, self.broken.get(name) or self.kept.get(name, [])))[:1000]
        return f"{text}; it serves with its last good settings meanwhile" if name in self.kept else text

    def with_problems(self, problems: Mapping[str, list[Problem]], in_use: Mapping[str, Model]) -> "Scan":
        """These models are broken too. A broken one that is in use stays as it is in `in_use`."""
        broken = {**self.broken, **problems, **self.kept}
        kept = {name: broken.pop(name) for name in broken.keys() & in_use.keys()}
        models = {name: model for name, model in self.models.items() if name not in broken}
        return Scan(models | {name: in_use[name] for name in kept}, broken, kept)

    def warnings(self) -> list[str]:
        groups = defaultdict(list)
        for name in sorted([*self.models, *self.broken]):
            groups[name.casefold()].append(name)
        twins = (" and ".join(names) for names in groups.values() if len(names) > 1)
        return [f"{names} would collide on a case-insensitive disk; rename one" for names in twins]


class ModelFolder:
    """Owns the caches that make a scan cheap when little has changed. One scan runs at a time."""

    def __init__(self, config: Config, sleep: Callable[[float], object] = time.sleep) -> None:
        self._config = config
        self._sleep = sleep
        self.fingerprints = Fingerprints(state_dir(config) / "fingerprints.json")
        self._parsed: dict[Path, tuple[bytes, Kcpps]] = {}
        self._built: dict[str, tuple[Kcpps, Model]] = {}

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
        files = self._list_files()
        self._parsed = {path: parsed for path, parsed in self._parsed.items() if path.stem in files}
        if self._built:
            results = list(map(self._read, files.values()))
        else:
            with ThreadPoolExecutor(8) as pool:  # the first scan mostly waits for disks
                results = list(pool.map(self._read, files.values()))
        scan = Scan()
        for name, result in zip(files, results, strict=True):
            if isinstance(result, Model):
                scan.models[name] = result
            else:
                scan.broken[name] = result
        return scan

    def _list_files(self) -> dict[str, list[Path]]:
        folder = self._config.models.config_dir
        files = defaultdict(list)
        try:
            for name in sorted(os.listdir(folder)):
                if (
                    name.lower().endswith(SUFFIXES)
                    and not name.startswith((".", "~$"))
                    and name.isprintable()
                ):
                    files[Path(name).stem].append(folder / name)
        except OSError as error:
            message = f"cannot read {folder} ({error.strerror}); create the folder or correct the path"
        else:
            if len(files) <= MAX_MODELS:
                return files
            message = f"{folder} holds more than {MAX_MODELS} models; split them between nodes"
        raise ConfigError([Problem(str(self._config.file), "models.config_dir", message)])

    def _read(self, paths: list[Path]) -> Model | list[Problem]:
        file = paths[0]
        if len(paths) > 1:
            return [Problem(str(file), "", f"{paths[1].name} gives the same model ID; rename one")]
        problems: list[Problem] = []
        source = None
        try:
            source = self._parse(file)
            problems += rule_problems(file, source.settings, self._config)
            fingerprints, size = measure_files(file, source.settings, self.fingerprints)
            if problems:
                return self._redacted(problems, source)
            known_source, known = self._built.get(file.stem, (None, None))
            if known and known_source == source and known.engine.fingerprints == fingerprints:
                return known
            model = build_model(file, source, fingerprints, size, self._config)
            if known and known.engine == model.engine:
                model = replace(model, engine=known.engine)  # requests then match it without comparing fields
            self._built[file.stem] = source, model
            return model
        except ConfigError as error:
            return self._redacted(problems + error.problems, source) if source else error.problems
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # no fault of this file's, so the scan is void
                raise ConfigError([Problem(str(file), "", f"cannot be read ({error.strerror})")]) from error
            return [Problem(str(file), "", f"cannot be read ({error.strerror}); check the file")]

    def _redacted(self, problems: list[Problem], source: Kcpps) -> list[Problem]:
        redactor = redactor_for(source, self._config)
        return [replace(problem, message=redactor.text(problem.message)) for problem in problems]

    def _parse(self, file: Path) -> Kcpps:
        if not file.is_file():
            raise OSError(0, "Not a regular file")
        with file.open("rb") as handle:
            data = handle.read(min(os.fstat(handle.fileno()).st_size, MAX_FILE_BYTES) + 1)
        if file not in self._parsed or self._parsed[file][0] != data:
            self._parsed[file] = (data, parse_kcpps(data, file))
        return self._parsed[file][1]
