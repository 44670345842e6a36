"""Finds all that decides a model's answers and that its identity leaves out. It blocks.

The identity samples the weights and has the main settings, and stores hold it. Here are the other settings,
and every byte of every file. A master lets two replicas share an ID only if these are the same too.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.file_choice import is_folder_setting
from hostler_common.spec.hub import MAX_FILES
from hostler_node.engines.registry import ENGINES
from hostler_node.models.model import Contents, EngineModel
from hostler_node.readers.fingerprints import Fingerprints
from hostler_node.readers.hashes import FileHash, FileHashes
from hostler_node.system.digest import digest

MAX_PATH_LENGTH = 4096

# One value may name several files, as `a.gguf:0.5,b.gguf:1`, `name=/path` and a JSON object do.
_POSSIBLE_PATH = re.compile(r"""[^\s,:="'{}\[\]]+""")


class ContentsReader:
    """Reads the contents of one model, once."""

    def __init__(
        self,
        model: EngineModel,
        folder: Path,
        fingerprints: Fingerprints,
        hashes: FileHashes,
        from_hub: Mapping[Path, str],
    ) -> None:
        """The backend starts in `folder`. `from_hub` has the sha256 of each file that was downloaded."""
        self._model = model
        self._engine = ENGINES[model.backend.engine]
        self._folder = folder
        self._fingerprints = fingerprints
        self._hashes = hashes
        self._from_hub = from_hub
        self._found: dict[Path, tuple[str, FileHash]] = {}

    def read(self) -> Contents:
        """Raises ConfigError for a file that cannot be read."""
        try:
            settings = self._settings()
        except OSError as error:
            message = f"cannot read {error.filename} ({error.strerror}), which is a part of the model"
            raise ConfigError([Problem(str(self._model.file), "", message)]) from None
        hashes = [found.sha256 for _, found in self._found.values()]
        return Contents(
            settings,
            None if None in hashes else digest([settings, sorted(set(map(str, hashes)))]),
            digest([(fingerprint, found.edits) for fingerprint, found in self._found.values()]),
        )

    def _settings(self) -> dict[str, str]:
        parts: dict[str, list[object]] = defaultdict(list)
        for field, locations in self._model.backend.weights.locations().items():
            for path in map(Path, filter(os.path.isabs, locations if field != "draft" else ())):
                self._weights_at(path)
                if beside := self._settings_in(path):
                    parts["config_files"].append(beside)
        for flag in self._model.answer_flags:
            parts[flag.name[:64]].append([self._without_paths(value) for value in flag.values])
        return {name: digest(values) for name, values in parts.items()}

    def _without_paths(self, value: str) -> str:
        """Puts each file's fingerprint in place of its path, as hosts keep one file in different places."""

        def replacement(found: re.Match[str]) -> str:
            text, looks_like_path = found[0], re.search(r"[\w-][./]|/[\w.-]", found[0])
            # One that is not on this host lies in a container, or else the engine will not start.
            name = Path(text).name if os.path.isabs(text) else text
            return (self._identify(text) or name) if looks_like_path else text

        if not re.search(r"[^-\d.,]", value):  # Most values are numbers, and each scan comes this way.
            return value
        return self._identify(value) or _POSSIBLE_PATH.sub(replacement, value)

    def _identify(self, text: str) -> str:
        """Returns a digest of the file or folder that a text names, or "" if it names none."""
        if len(text) > MAX_PATH_LENGTH or not re.search(r"\w", text):
            return ""
        path = self._folder / os.path.expanduser(text)
        if os.path.isfile(path) or os.path.isdir(path):
            return digest([self._weights_at(path), self._settings_in(path)])
        return ""

    def _weights_at(self, path: Path) -> list[str]:
        with suppress(ValueError):  # A tokenizer's folder has no weights.
            return list(map(self._note, self._engine.weight_files(path)))
        return []

    def _settings_in(self, folder: Path) -> dict[str, str]:
        if not folder.is_dir():
            return {}
        inner = [*folder.glob("[0-9]*_*/*"), *folder.glob("additional_chat_templates/*")]
        files = {file.relative_to(folder).as_posix(): file for file in (*folder.iterdir(), *inner)}
        used = (
            name
            for name, file in sorted(files.items())
            if (is_folder_setting(name, with_code=True) or name.endswith(".safetensors"))
            and not name.startswith((".", "model-", "model.safetensors"))  # The last two are the weights.
            and file.is_file()
        )
        return {name: self._note(files[name]) for name in list(used)[:MAX_FILES]}

    def _note(self, file: Path) -> str:
        fingerprint, _ = self._fingerprints.of(file)
        self._found[file] = fingerprint, self._hashes.of(file, fingerprint, self._from_hub.get(file, ""))
        return fingerprint
