"""SGLang, with the flags of version 0.5."""

import asyncio
from pathlib import Path

import yaml

from hostler_common.config.private_files import write_private
from hostler_common.errors import BackendFailed
from hostler_node.engines.pytorch_server import PyTorchServer, fraction

STATIC_SHARE = 0.88  # of its room, for weights and cache; activations and captured graphs take the rest


class Sglang(PyTorchServer):
    """SGLang's own Ollama routes drop tools, images and `format`, so that API is translated for it too."""

    program = "sglang"

    async def start(self) -> None:
        launch, spec = self.launch, self.launch.spec
        process = await self._new_process()
        # Its fraction is of what is free as it starts, and not of the card.
        parts = [each.reserved / max(each.free, each.reserved, 1) for each in launch.allocations]
        flags = self._flags(
            {
                "--model-path": spec.weights.model,
                "--host": "127.0.0.1",
                "--port": process.port,
                "--served-model-name": self.model_name(spec),
                "--tensor-parallel-size": launch.card_count,
                "--mem-fraction-static": fraction(STATIC_SHARE * min(parts or [self._share()])),
                "--context-length": spec.context,
                "--max-running-requests": spec.slots,
            }
        )
        flags = await asyncio.to_thread(self._with_key_in_file, flags, process.key, process.folder)
        # Its workers otherwise meet at a port that PyTorch opens on every address.
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (process.folder / "rendezvous").as_uri()}
        env = self._environment(meeting)
        # Its /health generates a token.
        await self._start_process(process, [self.program, "serve", *flags], env, "/ready")

    def _with_key_in_file(self, flags: list[str], key: str, folder: Path) -> list[str]:
        """Passes the key in a private file, as every user can read a command line.

        SGLang takes one `--config` only, so the model's own is merged into ours. It blocks.
        """
        settings = {}
        if "--config" in flags[:-1]:
            position = flags.index("--config")
            own_file = self.launch.config.models.config_dir / flags[position + 1]
            flags = flags[:position] + flags[position + 2 :]
            try:
                settings = {**(yaml.safe_load(own_file.read_bytes()) or {})}
            except (yaml.YAMLError, TypeError):
                raise BackendFailed(f"args: {own_file} must hold `flag: value` lines of YAML") from None
            settings.pop("api_key", None)
        write_private(file := folder / "sglang.yaml", yaml.safe_dump(settings | {"api-key": key}).encode())
        return ["--config", str(file), *flags]


ENGINE = Sglang
