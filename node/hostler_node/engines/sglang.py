"""SGLang, with the flags of version 0.5."""

from hostler_node.engines.backend_process import BackendProcess
from hostler_node.engines.preset import NO_TELEMETRY, Preset, fraction

STATIC_SHARE = 0.88  # of its room, for weights and cache; activations and captured graphs take the rest


class Sglang(Preset):
    """Its own Ollama routes drop tools, images and `format`, so ours translate for it too."""

    program = "sglang"

    async def start(self) -> None:
        launch, spec = self.launch, self.launch.spec
        process = BackendProcess(self.program, launch.redactor)
        # Its fraction is of what is free as it starts, and not of the card.
        parts = [each.reserved / max(each.free, each.reserved, 1) for each in launch.allotments]
        flags = self._flags(
            {
                "--model-path": spec.server.weights,
                "--host": "127.0.0.1",
                "--port": process.port,
                "--served-model-name": self.model_name(spec),
                "--api-key": process.key,  # it reads no variable for this
                "--tensor-parallel-size": launch.card_count,
                "--mem-fraction-static": fraction(STATIC_SHARE * min(parts or [self._share()])),
                "--context-length": spec.settings.contextsize,
                "--max-running-requests": spec.settings.parallelrequests,
            }
        )
        # Its /health generates a token.
        await self._start_process(process, [self.program, "serve", *flags], NO_TELEMETRY, "/ready")
