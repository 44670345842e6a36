"""Any OpenAI-compatible server, started by the command in the model's file."""

from pathlib import Path

from hostler_common.config.settings import Config
from hostler_common.spec.document import PLACEHOLDER
from hostler_node.engines.estimate import UNREAD_WEIGHTS_FACTOR, Estimate, estimate_ggufs
from hostler_node.engines.openai_server import OpenAiServer
from hostler_node.models.model import Model
from hostler_node.models.server_setup import program_fault


class Command(OpenAiServer):
    program = "the command"

    async def start(self) -> None:
        launch, spec = self.launch, self.launch.spec
        process = await self._new_process()
        values = {
            "port": process.port,
            "key": process.key,
            "name": self.model_name(spec),
            "weights": spec.server.weights,
            "context": spec.settings.contextsize,
            "parallel": spec.settings.parallelrequests or 1,
            "gpus": launch.card_count,
        }

        def fill(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), text)

        env = {name: fill(value) for name, value in spec.env.items()}
        await self._start_process(process, list(map(fill, spec.server.command)), env, spec.server.health)
        await self._recognise()

    @classmethod
    def program_fault(cls, model: Model, config: Config) -> tuple[str, str] | None:
        spec = model.engine
        return program_fault(spec.server.command[0], None, spec.env.get("PATH"), config.models.config_dir)

    @classmethod
    def estimate(cls, model: Model, config: Config, *, on_gpu: bool) -> Estimate:
        spec = model.engine
        if Path(spec.server.weights).suffix.lower() != ".gguf":
            return Estimate(int(model.size * UNREAD_WEIGHTS_FACTOR))
        # What loads a GGUF is nearly always built on llama.cpp, and often takes its flags.
        flags = ["-c", str(spec.settings.contextsize), *spec.server.command, "--model", spec.server.weights]
        return estimate_ggufs([flags], config.models.config_dir, on_gpu=on_gpu, has_all_logits=True)
