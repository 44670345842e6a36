"""Has a model of the cluster write one tool's example requests, and saves them in the master's store."""

import msgspec

from hostler_common.errors import BackendFailed, RequestError
from hostler_common.rpc.examples import Claim, Written
from hostler_common.rpc.route_pb2 import ExampleVersion, Request
from hostler_node.wire.master_calls import MasterCalls, is_about_the_text, require_success
from mcp_tool_router.example_prompt import chat_request, read_answer, version_of

TRIES = 3


class ExampleWriter:
    def __init__(self, masters: MasterCalls) -> None:
        self._masters = masters
        self._thinking_models: set[str] = set()

    async def write(self, text: str, model: str) -> bool:
        """Returns False if another node has taken the tool. Raises RequestError while the model is away.

        A tool that the model cannot write for is saved as such, so that it is not asked for again and again.
        """
        version = ExampleVersion(version=version_of(text))
        for _ in range(TRIES):
            written = await self._ask(Request(public_id=model, write_examples=version), text)
            if isinstance(written, Claim):
                return written is Claim.ALREADY_WRITTEN
            if written.examples:
                break
        await self._masters.call(
            Request(public_id=model, save_examples=version), msgspec.json.encode(written)
        )
        return True

    async def _ask(self, request: Request, text: str) -> Written | Claim:
        model = request.public_id
        body = chat_request(text, model, thinks=(thinks := model in self._thinking_models))
        try:
            reply, data = await self._masters.call(request, msgspec.json.encode(body))
            if reply.status in (Claim.TAKEN, Claim.ALREADY_WRITTEN):
                return Claim(reply.status)
            require_success(reply, model)
        except RequestError as error:
            if not is_about_the_text(error):
                raise
            return Written([], str(error)[:300])
        try:
            examples, thought_too_long = read_answer(data)
        except ValueError as error:
            raise BackendFailed(f"{model}: {error}") from None
        if thought_too_long and not (thinks and examples):
            self._thinking_models.add(model)
            return Written([], "the model was still thinking when its tokens ran out")
        return Written(examples, "" if examples else "the model's answer had no line that could be a request")
