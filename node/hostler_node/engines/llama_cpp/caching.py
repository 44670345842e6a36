"""Starts a llama-server so that the node, and not the server, decides what is cached."""

import asyncio
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hostler_common.config.settings import Config
from hostler_common.errors import Problem
from hostler_common.spec.flags import Flag, Flags
from hostler_common.spec.gguf import header_of
from hostler_common.spec.model_spec import ModelSpec
from hostler_node.engines.endpoint import Endpoint
from hostler_node.engines.launch import Launch
from hostler_node.engines.llama_cpp.memory import buffers
from hostler_node.engines.llama_cpp.slot_cache import SlotCache
from hostler_node.engines.slots import SlotLayout
from hostler_node.system.digest import digest
from hostler_node.system.processes import output_of

HELP_SECONDS = 60  # Without its help, a build would be given the wrong flags.
UNKNOWN_BYTES_PER_TOKEN = 1024  # It is low, so that a first save is tried, and tells the size.
SAMPLE_TOKENS = 8192

_NAMES_WEIGHTS = re.compile("model|lora|mmproj|control-vector")
_help_texts: dict[tuple[Path, int], str] = {}


def help_of(program: Path, config: Config) -> str:
    """Returns the program's `--help`, which is cached until the program changes. It blocks."""
    key = (program, program.stat().st_mtime_ns)
    if not _help_texts.get(key):
        _help_texts[key] = output_of([str(program), "--help"], config, seconds=HELP_SECONDS)
    return _help_texts[key]


def overridden_flags(spec: ModelSpec, flags: Flags) -> Iterator[Problem]:
    for flag in flags:
        is_ram_cache = flag.name in ("--cache-ram", "--cache-idle-slots") and flag.value != "0"
        if is_ram_cache or flag.name in ("--slot-save-path", "--slot-prompt-similarity"):
            cause = "the node chooses slots, and saves conversations within its models.prompt_cache"
            yield spec.origin.problem("args", f"{flag.name} is not used: {cause}; remove it")


class Caching:
    """What one start of a llama-server needs for its SlotCache. Its constructor blocks."""

    def __init__(self, launch: Launch, program: Path, help_text: str, given: Flags) -> None:
        """`given` are the flags that it is started with."""
        self._launch = launch
        self._given = given
        can_save = "--slot-save-path" in help_text
        self.folder = launch.conversations.make_folder(launch.spec.name) if can_save else None
        # Its own cache in RAM would give a request the best match among all owners' prompts.
        self.flags = ["--cache-ram", "0"] if "--cache-ram" in help_text else []
        self.flags += ["--slot-save-path", str(self.folder)] if self.folder else []
        self.writes = [self.folder] if self.folder else []
        self._files = [program, *launch.spec.files(), *map(Path, _files_in(given))]
        self._versions = self._read_versions()

    async def open(self, endpoint: Endpoint, layout: SlotLayout) -> SlotCache:
        """Returns the cache of the server, which is ready."""
        spec, files = self._launch.spec, self._launch.conversations
        versions, loaded, bytes_per_token = await asyncio.to_thread(self._inspect, layout)
        # llama-server restores a file from other weights without complaint, and then answers wrongly.
        settings = [
            spec.name,
            repr((spec.weights, spec.context, spec.slots, spec.options)),
            spec.args,
            spec.env,
            self._launch.config.llama.extra_args,
        ]
        backend = digest([settings, self._versions, versions, loaded, layout.build])
        costs = files.costs_of(spec.name, backend, bytes_per_token)
        embeds = self._given.has("--embeddings", "--reranking")
        return SlotCache(endpoint, layout, files, self.folder, backend, costs, embeds=embeds)

    def _inspect(self, layout: SlotLayout) -> tuple[list[object], object, float]:
        """The files are looked at again, as one may have been replaced while the server started."""
        loaded = self._launch.config.models.config_dir / layout.weights
        bytes_per_token: float = UNKNOWN_BYTES_PER_TOKEN
        if header := header_of(str(loaded)):
            flags = Flags(
                [*self._given, Flag("--ctx-size", (str(SAMPLE_TOKENS),)), Flag("--parallel", ("1",))]
            )
            bytes_per_token = buffers(header, flags, on_gpu=False, has_all_logits=False).cache / SAMPLE_TOKENS
        return self._read_versions(), _version_of(loaded), bytes_per_token

    def _read_versions(self) -> list[object]:
        return [_version_of(self._launch.config.models.config_dir / file) for file in self._files]


def _files_in(flags: Flags) -> Iterator[str]:
    """One value may name several, as `--lora-scaled a.gguf:0.5,b.gguf:1` does."""
    for flag in flags:
        for value in flag.values if _NAMES_WEIGHTS.search(flag.name) else ():
            yield from (value, *re.split("[,:]", value))


def _version_of(path: Path) -> object:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None
