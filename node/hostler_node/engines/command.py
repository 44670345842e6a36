"""Any OpenAI-compatible server, started by the command in the model's file."""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import psutil

from hostler_common.apis.base import Task
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, Problem
from hostler_common.spec import exposure
from hostler_common.spec.document import PLACEHOLDER, placeholders_in
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.flags import Flag, Flags, Meaning
from hostler_common.spec.gguf import header_of
from hostler_common.spec.model_spec import EngineSpec, ModelSpec
from hostler_common.tasks import in_daemon_thread
from hostler_mcp.definition import EntryError
from hostler_node.engines import answers
from hostler_node.engines.base import FillVariables
from hostler_node.engines.estimate import UNREAD_WEIGHTS_FACTOR, Estimate
from hostler_node.engines.gguf.card import read_card
from hostler_node.engines.llama_cpp.caching import Caching, help_of, overridden_flags
from hostler_node.engines.llama_cpp.estimate import estimate_ggufs
from hostler_node.engines.unknown_server import UnknownServer
from hostler_node.models.card import ModelCard
from hostler_node.models.model import EngineModel
from hostler_node.models.programs import program_fault
from hostler_node.sandbox.sandbox import EngineNeeds


class Command(UnknownServer):
    program = "the command"

    _caching: Caching | None = None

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
        command = list(map(fill, spec.args))
        if self.saves_conversations(spec):
            self._caching = await in_daemon_thread(self._prepare_caching)
            command += self._caching.flags if self._caching else []
        await self._start_process(process, command, env, spec.options.health)
        has_key = spec.options.api_key or "key" in placeholders_in(spec.args, spec.env)
        if not has_key and (address := await asyncio.to_thread(self._open_address, process.port)):
            raise BackendFailed(f"the command listens on {address} with no key; {exposure.REMEDY}")
        await self._recognise()
        if self._caching and self.slot_layout:
            self.prompt_cache = await self._caching.open(self.endpoints[0], self.slot_layout)

    def _prepare_caching(self) -> Caching | None:
        """It blocks."""
        spec, config = self.launch.spec, self.launch.config
        name = spec.args[0]
        located = config.models.config_dir / name if Path(name).name != name else name
        if (found := shutil.which(located, path=spec.env.get("PATH"))) is None:
            return None
        help_text = help_of(Path(found), config)
        return Caching(self.launch, Path(found), help_text, _as_llamas(spec)) if help_text else None

    def sandbox_needs(self) -> EngineNeeds:
        return replace(super().sandbox_needs(), writes=self._caching.writes if self._caching else ())

    @classmethod
    def saves_conversations(cls, spec: EngineSpec) -> bool:
        """A llama-server behind a script or in a container could not be given flags, or our folder."""
        return LLAMA_CPP.is_program(Path(spec.args[0]).name)

    @classmethod
    def unused_settings(cls, spec: ModelSpec, config: Config) -> Iterator[Problem]:
        if cls.saves_conversations(spec):
            yield from overridden_flags(spec, spec.flags)

    def _open_address(self, port: int) -> str:
        """Finds a listener beyond loopback, which may be a server's default and in no flag. It blocks."""
        for pid in self.pids():
            with suppress(psutil.Error):
                for each in psutil.Process(pid).net_connections("tcp"):
                    is_ours = each.status == psutil.CONN_LISTEN and each.laddr.port == port
                    if is_ours and not ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback:
                        return str(each.laddr.ip)
        return ""

    @classmethod
    def model_name(cls, spec: EngineSpec) -> str:
        """A name in the command stands for `upstream_model`."""
        if not spec.options.upstream_model:
            for flag in spec.flags.meaning(Meaning.NAME):
                if flag.value and not PLACEHOLDER.search(flag.value):
                    return flag.value.partition(",")[0]
        return super().model_name(spec)

    @classmethod
    def missing_command(cls, model: EngineModel, config: Config) -> Problem | None:
        spec = model.backend
        fault = program_fault(spec.args[0], None, spec.env.get("PATH"), config.models.config_dir)
        return Problem(str(model.file), *fault) if fault else None

    @classmethod
    def locate(cls, spec: ModelSpec) -> str:
        """Finds the weights for the identity and the estimate: `weights`, or a GGUF in the command."""
        words = [flag.value for flag in spec.flags.meaning(Meaning.MODEL) if flag.words] or spec.args
        named = (
            spec.origin.file.parent / word.rpartition("=")[2]
            for word in words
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
    def answer_flags(cls, spec: EngineSpec, config: Config) -> list[Flag]:
        return answers.of_command(spec.flags)

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        """Reads the card from the GGUF.

        The server may not use the template that we found, so that proves nothing against a request.
        """
        header, serves = header_of(spec.weights.model), {Task.COMPLETION: True}
        if header is not None and header.cannot_generate:
            serves = {Task.COMPLETION: False, Task(header.purpose): True}
        card = read_card(header, spec, _as_llamas(spec), config.models.config_dir)
        return replace(
            card,
            format="safetensors" if spec.weights.model and Path(spec.weights.model).is_dir() else card.format,
            takes_tools=card.takes_tools or None,
            thinks=card.thinks or None,
            serves=serves,
        )

    @classmethod
    def estimate(cls, model: EngineModel, config: Config, *, on_gpu: bool) -> Estimate:
        spec = model.backend
        if Path(spec.weights.model).suffix.lower() != ".gguf":
            return Estimate(int(model.size * UNREAD_WEIGHTS_FACTOR))
        known = LLAMA_CPP.parse(["-c", str(spec.context), "--model", spec.weights.model])
        flags = Flags([*_as_llamas(spec), *known])
        return estimate_ggufs([flags], config.models.config_dir, on_gpu=on_gpu, has_all_logits=True)


def _as_llamas(spec: EngineSpec) -> Flags:
    """Reads a command as llama-server would. What loads a GGUF is nearly always built on llama.cpp."""
    flags = [*LLAMA_CPP.from_variables(spec.env), *LLAMA_CPP.parse(spec.args)]
    return Flags(flag for flag in flags if flag.meaning is not Meaning.CONTEXT)  # The spec has that.


ENGINE = Command
