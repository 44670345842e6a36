"""The files in which a node keeps conversations that are in no slot."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hostler_common.config.private_files import make_private_dir, state_dir
from hostler_common.config.settings import Config
from hostler_common.sizes import GB, format_size
from hostler_node.prompt_cache.cached import Cached, Costs
from hostler_node.prompt_cache.index import Index, SavedConversation
from hostler_node.system.digest import digest

log = logging.getLogger("hostler.node")

MARGIN_BYTES = GB  # It stays free for the store and the logs, which may be on the same disk.
SWEEP_SECONDS = 60


class ConversationFiles:
    """Owns the folder and its index. The index is in memory, so no file outlasts the node's process.

    An engine writes a file between `reserve` and `keep`. Whatever else is found there is deleted.
    """

    def __init__(self, config: Config) -> None:
        self.index = Index()
        self._config = config
        self._root = state_dir(config) / "prompt-cache"
        self._costs: dict[str, tuple[str, Costs]] = {}
        self._lacks_room = False

    @property
    def is_on(self) -> bool:
        return self._config.models.prompt_cache > 0

    def make_folder(self, model: str) -> Path | None:
        """Returns the folder for one model's files, or None if there can be none. It blocks."""
        if not self.is_on:
            return None
        try:
            for folder in (self._root.parent, self._root, self._root / digest(model)):
                make_private_dir(folder)
        except OSError as error:
            log.warning("cannot save conversations in %s: %s", self._root, error.strerror)
            return None
        return folder

    def costs_of(self, model: str, backend: str, bytes_per_token: float) -> Costs:
        """Returns what was learned in the backend's earlier runs, or else starts from `bytes_per_token`."""
        if model not in self._costs or self._costs[model][0] != backend:
            self._costs[model] = backend, Costs(bytes_per_token)
        return self._costs[model][1]

    async def reserve(
        self, backend: str, folder: Path, cached: Cached, size: int
    ) -> SavedConversation | None:
        """Makes room for a file of about `size` bytes. Returns None if it is not to be saved."""
        room = await self._room()
        if size > room and not self._lacks_room:
            cause = (
                "models.prompt_cache" if room == self._config.models.prompt_cache else "the disk's free space"
            )
            log.warning("a conversation of %s is not saved, as it is over %s", format_size(size), cause)
        self._lacks_room = size > room
        if self._lacks_room or not self.index.takes(cached.prompt):
            return None
        file = SavedConversation(backend, cached, folder / secrets.token_hex(16), size, time.monotonic())
        self.index.files.append(file)
        dropped = self.index.drop_earlier_turns(file) + self.index.drop_beyond(room)
        await _delete(dropped)
        return None if file in dropped else file

    async def keep(self, file: SavedConversation, size: int) -> bool:
        """Takes in a file that the engine has written with `size` bytes. Returns whether it is kept."""
        if file not in self.index.files or not await asyncio.to_thread(_seal, file.path, size):
            await self.discard(file)
            return False
        file.size, file.is_whole = size, True
        dropped = self.index.drop_beyond(self._config.models.prompt_cache)
        await _delete(dropped)
        return file not in dropped

    async def discard(self, file: SavedConversation) -> None:
        await _delete(self.index.drop([file]))

    async def keep_sweeping(self) -> None:
        while True:
            await self._sweep()
            await asyncio.sleep(SWEEP_SECONDS)

    async def close(self) -> None:
        self.index.files.clear()
        await self._sweep()

    async def _sweep(self) -> None:
        found = await asyncio.to_thread(lambda: set(self._root.glob("*/*")))
        self.index.drop_expired(time.monotonic())
        if strays := found - {file.path for file in self.index.files}:
            await asyncio.to_thread(_unlink, strays)

    async def _room(self) -> int:
        try:
            free = (await asyncio.to_thread(shutil.disk_usage, self._root)).free
        except OSError:
            return 0
        written = sum(file.size for file in self.index.files if file.is_whole)
        return min(self._config.models.prompt_cache, written + free - MARGIN_BYTES)


async def _delete(files: list[SavedConversation]) -> None:
    if files:
        await asyncio.to_thread(_unlink, [file.path for file in files])


def _unlink(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _seal(path: Path, size: int) -> bool:
    """Makes a file private, and returns whether it is whole. An engine may overlook a failed write."""
    with suppress(OSError):
        path.chmod(0o600)
        return path.stat().st_size == size
    return False
