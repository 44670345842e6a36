"""Chooses the context that `hostler init` gives a model. It blocks."""

from functools import cached_property

from hostler_common.config.settings import Config
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.gguf import Header
from hostler_node.engines.hardware import find_devices
from hostler_node.engines.llama_cpp.estimate import GPU_RUNTIME_BYTES
from hostler_node.engines.llama_cpp.memory import buffers

LEAST_CONTEXT = 8192
# A coding agent's first request takes up to 20,000 tokens, and it needs room to work beyond that.
LARGER_CONTEXTS = (65536, 32768, 16384)
PART_OF_GPU, PART_OF_RAM = 0.85, 0.5  # The rest is left for other programs, and for a projector.


class ContextChooser:
    def __init__(self, config: Config) -> None:
        self._config = config

    def choose(self, header: Header) -> int:
        """Returns the largest context that fits one device, and that the model was trained for."""
        trained = header.number("context_length") or LEAST_CONTEXT
        if trained <= LEAST_CONTEXT:
            return trained
        room, on_gpu = self._device
        for context in (min(each, trained) for each in LARGER_CONTEXTS):
            flags = LLAMA_CPP.parse(["--ctx-size", str(context), "--n-gpu-layers", "-1"])
            if buffers(header, flags, on_gpu=on_gpu, has_all_logits=True).total <= room:
                return context
        return LEAST_CONTEXT

    @cached_property
    def _device(self) -> tuple[float, bool]:
        """The bytes that a model may take of the largest device, and whether that is a GPU."""
        devices = find_devices(self._config)
        readings = devices.read()
        size = max(filter(None, devices.capacity(readings, dict.fromkeys(readings, 0)).values()), default=0)
        return (
            (size * PART_OF_RAM, False) if devices.is_ram else (size * PART_OF_GPU - GPU_RUNTIME_BYTES, True)
        )
