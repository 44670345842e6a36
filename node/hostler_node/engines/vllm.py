"""vLLM, with the flags of version 0.33."""

from dataclasses import replace

from hostler_common.sizes import MB
from hostler_node.engines.pytorch_server import PyTorchServer, fraction

MOST = 0.92  # its own default
CONTEXT_BYTES = 512 * MB  # it has taken these before it checks that its fraction is free


class Vllm(PyTorchServer):
    program = "vllm"
    dialect = replace(PyTorchServer.dialect, truncation={True: {"truncate_prompt_tokens": -1}})

    async def start(self) -> None:
        launch, spec = self.launch, self.launch.spec
        process = await self._new_process(takes_socket=True)
        # One fraction, of each card's total, serves for all its cards.
        parts = [min(each.reserved, each.free - CONTEXT_BYTES) / each.total for each in launch.allocations]
        flags = self._flags(
            {
                "--host": "127.0.0.1",
                "--port": None if process.socket else process.port,
                "--uds": process.socket,
                "--served-model-name": self.model_name(spec),
                "--tensor-parallel-size": launch.card_count,
                "--gpu-memory-utilization": fraction(min(*parts or [self._share() * MOST], MOST)),
                "--max-model-len": spec.context,
                "--max-num-seqs": spec.slots,
            }
        )
        # Its workers otherwise meet on the host's outward address.
        env = {
            **self._environment({}),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_API_KEY": process.key,
        }
        await self._start_process(
            process, [self.program, "serve", spec.weights.model, *flags], env, "/health"
        )


ENGINE = Vllm
