"""Tells nodes the master's ranking settings, and answers their calls."""

import asyncio
from collections import Counter
from functools import partial
from typing import TypeVar

import msgspec

from hostler_common.config.settings import Ranking
from hostler_common.errors import BadRequest, DeadlineExceeded, QueueFull, StoreError, Unavailable
from hostler_common.rpc import calls
from hostler_common.rpc.calls import Answer
from hostler_common.rpc.examples import WRITE_SECONDS, Claim, StoredExamples, ToolVersions, Written
from hostler_common.rpc.failures import failure_of
from hostler_common.rpc.link import Link
from hostler_common.rpc.multiplexer import Stream
from hostler_common.rpc.operations import operation_of
from hostler_common.rpc.route_pb2 import RankingSettings, Reply, Request
from hostler_common.tasks import Tasks
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.ranking.example_store import ExampleStore
from hostler_master.ranking.model_calls import ModelCalls
from hostler_master.store.store import Store

T = TypeVar("T")

MAX_CALLS_A_NODE = 64


class RankingService:
    """Owns a task for each call of a node, and the one that polls the store, from `start` to `close`."""

    def __init__(
        self, options: Ranking, store: Store, registry: Registry, sessions: NodeSessions, models: ModelCalls
    ) -> None:
        self.examples = ExampleStore(store, self.tell_nodes)
        self._options = options
        self._registry = registry
        self._sessions = sessions
        self._models = models
        self._calls: Counter[NodeConnection] = Counter()
        self._tasks = Tasks()
        sessions.on_call = self._accept

    @property
    def examples_model(self) -> str:
        """The master's, or else that of some node. It is empty if no examples are written or used."""
        of_nodes = (node.snapshot.examples_model for node in self._registry.nodes.values())
        return self._options.examples_model or next(filter(None, of_nodes), "")

    def start(self) -> None:
        self.tell_nodes()
        self._tasks.keep_running(partial(self.examples.run, lambda: self.examples_model))

    async def close(self) -> None:
        await self._tasks.close()
        self.examples.client.close()

    def tell_nodes(self) -> None:
        settings = RankingSettings(
            embedding_model=self._options.cluster_model,
            examples_model=self._options.examples_model,
            examples_revision=self.examples.revision,
        )
        self._sessions.set_ranking(settings)

    def _accept(self, node: NodeConnection, link: Link, stream: Stream) -> None:
        if self._calls[node] >= MAX_CALLS_A_NODE:
            link.mux.fail(stream, failure_of(QueueFull("the node has too many calls to its master")))
            return
        self._calls[node] += 1
        task = self._tasks.spawn(calls.answer(link, stream, partial(self._answer, node)))
        task.add_done_callback(lambda _: self._end_call(node))

    def _end_call(self, node: NodeConnection) -> None:
        self._calls[node] -= 1
        if not self._calls[node]:
            del self._calls[node]

    async def _answer(self, node: NodeConnection, request: Request, body: bytes) -> Answer:
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                return await self._perform(node, request, body)
        except TimeoutError:
            raise DeadlineExceeded(f"{request.public_id} did not answer within {WRITE_SECONDS} s") from None
        except StoreError as error:
            raise Unavailable(str(error)) from error

    async def _perform(self, node: NodeConnection, request: Request, body: bytes) -> Answer:
        model = request.public_id
        match operation_of(request):
            case "embed":
                return await self._models.embed(model, body, is_question=request.embed.is_question)
            case "read_examples":
                versions = _decoded(body, ToolVersions).versions
                found = await self.examples.for_node(request.local_id, versions, model)
                return Reply(status=200), msgspec.json.encode(StoredExamples(found))
            case "write_examples":
                claim = await self.examples.claim(request.write_examples.version, model, node.node_id)
                if claim is not Claim.GRANTED:
                    return Reply(status=claim), b""
                return await self._models.chat(model, body)
            case "save_examples":
                await self.examples.save(request.save_examples.version, model, _decoded(body, Written))
                return Reply(status=204), b""
        raise BadRequest("this master does not know the operation")


def _decoded(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except ValueError as error:
        raise BadRequest(f"the master cannot read the node's call ({error})") from None
