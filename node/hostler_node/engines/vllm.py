"""vLLM, with the flags of version 0.32."""

import asyncio
import os
import shutil
from dataclasses import replace
from pathlib import Path

from hostler_common.errors import BackendFailed
from hostler_common.sizes import GB, MB
from hostler_common.spec.engine_flags import VLLM
from hostler_common.spec.flags import Meaning
from hostler_node.engines.pytorch.server import CPU_RUNTIME_BYTES, PyTorchServer, fraction

CONTEXT_BYTES = 512 * MB  # it has taken these before it checks that its fraction is free
CPU_BLOCK_ROOM = 1.25  # On the CPU, a context is rounded up to blocks of 128 tokens, and one more is kept.
UNKNOWN_CPU_CACHE_BYTES = 4 * GB  # for weights that it has yet to fetch

_GUARD = Path(__file__).with_name("pytorch") / "hostler_key_check.py"


class Vllm(PyTorchServer):
    program = "vllm"
    dialect = replace(PyTorchServer.dialect, truncation={True: {"truncate_prompt_tokens": -1}})

    async def start(self) -> None:
        spec = self.launch.spec
        process = await self._new_process(takes_socket=True)
        flags = self._flags(
            {
                "--host": "127.0.0.1",
                "--port": None if process.socket else process.port,
                "--uds": process.socket,
                "--served-model-name": self.model_name(spec),
                "--tensor-parallel-size": self._tensor_parallel_size(),
                "--gpu-memory-utilization": self._memory_fraction(),
                "--kv-cache-memory-bytes": await asyncio.to_thread(self._cache_in_ram),
                "--max-model-len": spec.context,
                "--max-num-seqs": spec.slots,
            }
        )
        flags.insert(0, "--enable-prompt-tokens-details")  # Its usage otherwise leaves out cached tokens.
        # Its workers otherwise meet on the host's outward address.
        env = {
            **self._environment({}),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_API_KEY": process.key,
        }
        if spec.sleeps:
            flags += ["--enable-sleep-mode"] if self.launch.has_gpu else []  # On the CPU, it would not start.
            flags += ["--middleware", f"{_GUARD.stem}.RequireKey"]
            await asyncio.to_thread(shutil.copy, _GUARD, process.folder)
            paths = filter(None, (str(process.folder), env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")))
            env |= {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": os.pathsep.join(paths)}
        await self._start_process(
            process, [self.program, "serve", spec.weights.model, *flags], env, "/health"
        )
        await self._ask_for_context()

    async def sleep(self) -> None:
        await self._control("POST", "/sleep?level=1")

    async def wake(self) -> None:
        """Its health route answers 200 while it sleeps, and so does a wake that is only partial."""
        await self._control("POST", "/wake_up")
        if b"false" not in await self._control("GET", "/is_sleeping"):
            raise BackendFailed("vllm is still asleep")
        await self.endpoints[0].check_health()

    def _memory_fraction(self) -> str:
        """One fraction, of each card's total, serves for all its cards."""
        most = self.launch.spec.placement.fraction
        parts = [min(each.reserved, each.free - CONTEXT_BYTES) / each.total for each in self._allocations()]
        if most:
            return fraction(min([*parts, most]))
        return fraction(min(*parts or [self._share() * VLLM.usual_fraction], VLLM.usual_fraction))

    def _cache_in_ram(self) -> int | None:
        """Sizes the cache where there is no GPU. Its fraction would be of all RAM, and count one process."""
        launch, spec = self.launch, self.launch.spec
        is_sized = spec.flags.has("--kv-cache-memory-bytes") or "VLLM_CPU_KVCACHE_SPACE" in spec.env
        if (
            launch.has_gpu
            or is_sized
            or spec.placement.fraction
            or spec.flags.meaning(Meaning.MEMORY_FRACTION)
        ):
            return None
        weights, cache = self.parts(spec, launch.config)
        reserved = sum(each.reserved for each in launch.allocations) if launch.is_reserved_in_bytes else 0
        least = int(cache * CPU_BLOCK_ROOM) + 32 * MB if cache else UNKNOWN_CPU_CACHE_BYTES
        return max(reserved - weights - CPU_RUNTIME_BYTES, least)


ENGINE = Vllm
