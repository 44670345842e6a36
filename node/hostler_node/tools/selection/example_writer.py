"""Has a model of the cluster write one tool's example requests, and saves them in the master's store."""

import msgspec

from hostler_common.errors import BackendFailed, RequestError
from hostler_common.rpc.examples import Claim, Written
from hostler_common.rpc.route_pb2 import ExampleVersion, Request
from hostler_node.wire.master_calls import MasterCalls, is_about_the_text, require_success
from mcp_tool_router.example_prompt import Prompter, version_of

TRIES = 3


class ExampleWriter:
    def __init__(self, masters: MasterCalls) -> None:
        self._masters = masters
        self._prompters: dict[str, Prompter] = {}

    async def write(self, text: str, model: str) -> bool:
        """Returns False if another node has taken the tool. Raises RequestError while the model is away.

        A tool that the model cannot write for is saved as such, so that it is not asked for again and again.
        """
        version = ExampleVersion(version=version_of(text))
        prompter = self._prompters.setdefault(model, Prompter(model))
        request, with_room = Request(public_id=model, write_examples=version), bool(prompter.thinks)
        for _ in range(TRIES):
            written = await self._ask(request, prompter, text, with_room)
            if isinstance(written, Claim):
                return written is Claim.ALREADY_WRITTEN
            if written.examples:
                break
            with_room = prompter.thinks is not False
        await self._masters.call(
            Request(public_id=model, save_examples=version), msgspec.json.encode(written)
        )
        return True

    async def _ask(self, request: Request, prompter: Prompter, text: str, with_room: bool) -> Written | Claim:
        model, body = request.public_id, prompter.request(text, with_room=with_room)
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
            examples, needs_room = prompter.read(data)
        except ValueError as error:
            raise BackendFailed(f"{model}: {error}") from None
        if needs_room and not (with_room and examples):
            return Written([], "the model's tokens ran out before it had answered")
        return Written(examples, "" if examples else "the model's answer had no line that could be a request")
