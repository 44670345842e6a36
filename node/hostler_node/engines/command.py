"""Any OpenAI-compatible server, started by the command in the model's file."""

from dataclasses import replace
from pathlib import Path

from hostler_common.apis.base import Task
from hostler_common.config.settings import Config
from hostler_common.errors import Problem
from hostler_common.spec.document import PLACEHOLDER
from hostler_common.spec.model_spec import EngineSpec, ModelSpec
from hostler_mcp.definition import EntryError
from hostler_node.engines.base import FillVariables
from hostler_node.engines.estimate import UNREAD_WEIGHTS_FACTOR, Estimate
from hostler_node.engines.gguf.card import read_card
from hostler_node.engines.llama_cpp.estimate import estimate_ggufs
from hostler_node.engines.unknown_server import UnknownServer
from hostler_node.models.card import ModelCard
from hostler_node.models.gguf import header_of
from hostler_node.models.model import EngineModel
from hostler_node.models.programs import program_fault


class Command(UnknownServer):
    program = "the command"

    async def start(self) -> None:
        launch, spec = self.launch, self.launch.spec
        process = await self._new_process(key=spec.options.api_key)
        values = {
            "port": process.port,
            "key": process.key,
            "name": self.model_name(spec),
            "weights": spec.weights.model,
            "context": spec.context,
            "parallel": spec.slots or 1,
            "gpus": launch.card_count,
        }

        def fill(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), text)

        env = {name: fill(value) for name, value in spec.env.items()}
        await self._start_process(process, list(map(fill, spec.args)), env, spec.options.health)
        await self._recognise()

    @classmethod
    def missing_command(cls, model: EngineModel, config: Config) -> Problem | None:
        spec = model.backend
        fault = program_fault(spec.args[0], None, spec.env.get("PATH"), config.models.config_dir)
        return Problem(str(model.file), *fault) if fault else None

    @classmethod
    def locate(cls, spec: ModelSpec) -> str:
        """Finds the weights for the identity and the estimate: `weights`, or a GGUF in the command."""
        named = (
            spec.origin.file.parent / word.rpartition("=")[2]
            for word in spec.args
            if word.lower().endswith(".gguf")
        )
        return super().locate(spec) or next((str(path) for path in named if path.is_file()), "")

    @classmethod
    def prepare(cls, spec: ModelSpec, fill: FillVariables) -> ModelSpec:
        try:
            args = tuple(fill(word, "args") for word in spec.args)
        except EntryError as error:
            raise EntryError("command", str(error)) from None
        return super().prepare(replace(spec, args=args), fill)

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        """Reads the card from the GGUF.

        The server may not use the template that we found, so that proves nothing against a request.
        """
        header, serves = header_of(spec.weights.model), {Task.COMPLETION: True}
        if header is not None and header.cannot_generate:
            serves = {Task.COMPLETION: False, Task(header.purpose): True}
        card = read_card(header, spec, spec.args, config.models.config_dir)
        return replace(card, takes_tools=card.takes_tools or None, thinks=card.thinks or None, serves=serves)

    @classmethod
    def estimate(cls, model: EngineModel, config: Config, *, on_gpu: bool) -> Estimate:
        spec = model.backend
        if Path(spec.weights.model).suffix.lower() != ".gguf":
            return Estimate(int(model.size * UNREAD_WEIGHTS_FACTOR))
        # What loads a GGUF is nearly always built on llama.cpp, and often takes its flags.
        flags = ["-c", str(spec.context), *spec.args, "--model", spec.weights.model]
        return estimate_ggufs([flags], config.models.config_dir, on_gpu=on_gpu, has_all_logits=True)


ENGINE = Command
