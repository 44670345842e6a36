"""SGLang, with the flags of version 0.5."""

import asyncio
from pathlib import Path

import yaml

from hostler_common.config.private_files import write_private
from hostler_common.spec.engine_flags import SGLANG
from hostler_common.spec.flags import Meaning, words_of
from hostler_node.engines.pytorch.server import PyTorchServer, fraction, read_config_file


class Sglang(PyTorchServer):
    """SGLang's own Ollama routes drop tools, images and `format`, so that API is translated for it too."""

    program = "sglang"

    async def start(self) -> None:
        spec = self.launch.spec
        process = await self._new_process()
        flags = self._flags(
            {
                "--model-path": spec.weights.model,
                "--host": "127.0.0.1",
                "--port": process.port,
                "--served-model-name": self.model_name(spec),
                "--tensor-parallel-size": self._tensor_parallel_size(),
                "--mem-fraction-static": self._memory_fraction(),
                "--context-length": max(spec.context, 0),
                "--max-running-requests": spec.slots,
            }
        )
        flags.append("--sleep-on-idle")  # Its scheduler otherwise spins a whole core while it has no work.
        flags.append("--enable-cache-report")  # Its usage otherwise leaves out cached tokens.
        if spec.sleeps and self.launch.has_gpu:
            flags += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        flags = await asyncio.to_thread(self._with_key_in_file, flags, process.key, process.folder)
        # Its workers otherwise meet at a port that PyTorch opens on every address.
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (process.folder / "rendezvous").as_uri()}
        env = self._environment(meeting)
        # Its /health generates a token.
        await self._start_process(process, [self.program, "serve", *flags], env, "/ready")
        await self._ask_for_context()

    async def sleep(self) -> None:
        await self._control("POST", "/release_memory_occupation")

    async def wake(self) -> None:
        await self._control("POST", "/resume_memory_occupation")
        await self.endpoints[0].check_health()

    def _memory_fraction(self) -> str:
        """Its fraction is of what is free as it starts, and not of the card."""
        asked = self.launch.spec.placement.fraction
        parts = [each.reserved / max(each.free, each.reserved, 1) for each in self._allocations()]
        if not parts and asked:
            return fraction(asked)
        return fraction(max(SGLANG.fraction_of_use, asked) * min(parts or [self._share()]))

    def _with_key_in_file(self, words: list[str], key: str, folder: Path) -> list[str]:
        """Passes the key in a private file, as every user can read a command line.

        SGLang takes one `--config` only, so the model's own is merged into ours. It blocks.
        """
        flags = SGLANG.parse(words)
        settings: dict[str, object] = {}
        for flag in flags.meaning(Meaning.CONFIG):
            settings = read_config_file(flag, self.launch.config.models.config_dir)
        write_private(file := folder / "sglang.yaml", yaml.safe_dump(settings | {"api-key": key}).encode())
        return [
            "--config",
            str(file),
            *words_of(flag for flag in flags if flag.meaning is not Meaning.CONFIG),
        ]


ENGINE = Sglang
