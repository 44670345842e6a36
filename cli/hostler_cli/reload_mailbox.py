"""How `hostler reload` reaches the node on its own host, which has no port: by two files in its folder.

A signal would bring no answer back, and a process ID means nothing across containers.
"""

import asyncio
import json
import secrets
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hostler_common.config.private_files import make_private_dir, state_dir, write_private
from hostler_common.config.reloading import READ_SECONDS, LiveConfig
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Unavailable

POLL_SECONDS = 1
PICK_UP_SECONDS = 5


def ask(config: Config) -> dict[str, Any]:
    folder, nonce = state_dir(config), secrets.token_hex(8)
    request, answer = folder / f"reload-{nonce}.ask", folder / f"reload-{nonce}.answer"
    began = time.monotonic()
    try:
        request.touch()
        while time.monotonic() - began < (PICK_UP_SECONDS if request.exists() else READ_SECONDS + 5):
            with suppress(FileNotFoundError):
                return dict(json.loads(answer.read_bytes()))
            time.sleep(0.05)
    except FileNotFoundError:
        pass  # a running node has made its folder
    finally:
        request.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    raise Unavailable(
        f"node {config.cluster.node_id} is not running here; "
        "a change to cluster.node_id or cluster.store_dir needs a restart"
    )


async def answer_requests(live: LiveConfig) -> None:
    folder = state_dir(live.config)
    while True:
        with suppress(OSError):  # the disk may come back, and SIGHUP works meanwhile
            for request in await asyncio.to_thread(_take_requests, folder):
                try:
                    outcome = asdict(await live.reload("local"))
                except ConfigError as error:
                    outcome = {"error": str(error)}
                await asyncio.to_thread(
                    write_private, request.with_suffix(".answer"), json.dumps(outcome).encode()
                )
        await asyncio.sleep(POLL_SECONDS)


def _take_requests(folder: Path) -> list[Path]:
    if not folder.is_dir():
        make_private_dir(folder)
    requests = list(folder.glob("reload-*.ask"))
    for request in requests:
        request.unlink()
    return requests
