"""What the fuzzer feeds. Each target takes any bytes, and raises only if it has found a fault.

An input's first byte picks a variant, such as a route or where a stream is cut.
"""

import json
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from hostler_common.apis import mcp, ollama
from hostler_common.apis.mcp import NULL_ID
from hostler_common.apis.token_meter import StreamMeter
from hostler_common.config.file import read_config
from hostler_common.errors import RequestError, RpcError
from hostler_common.json_depth import is_too_deep
from hostler_common.rpc import route_pb2
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.gguf import header_of
from hostler_common.spec.model_spec import EngineSpec, Weights
from hostler_master.api.mcp import envelope as mcp_envelope
from hostler_master.api.mcp import results as mcp_results
from hostler_node.engines.gguf.card import read_card
from hostler_node.engines.gguf.options import GgufOptions
from hostler_node.engines.llama_cpp.flags import server_flags
from hostler_node.engines.llama_cpp.memory import buffers
from hostler_node.engines.registry import ENGINES
from hostler_node.inference.chat.request import for_engine
from hostler_node.inference.infill.replies import CompletionShape, InfillShape, TextReply
from hostler_node.inference.model_field import ReplyRewriter, rewrite_request
from hostler_node.inference.ollama.embeddings import translate_embeddings
from hostler_node.inference.ollama.replies import Replies
from hostler_node.inference.ollama.requests import Translation, read_fields, translate
from hostler_node.inference.ollama.stopwatch import Stopwatch
from hostler_node.models.card import ModelCard
from hostler_node.readers.folder import ModelFolder
from tests.support.apis import route_at
from tests.support.chat import READERS, fed, reply_to

LIMIT = 1 << 20
OLLAMA_PATHS = ["/api/chat", "/api/generate", "/api/embed", "/api/embeddings"]
FILES = ["config.yaml", "m.kcpps", "m.model.yaml", "m.mcp.json"]
MODERN_HEADERS = {b"mcp-protocol-version": b"2026-07-28", b"mcp-method": b"tools/call", b"mcp-name": b"echo"}


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="hostler-fuzz-")


def _file(name, data):
    file = Path(_scratch().name, name)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(data)
    return file


def _pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def _require_json(text):
    msgspec.json.decode(text, type=msgspec.Raw)


def gguf(variant, data):
    """All that a node works out from a header must fit the node route."""
    if (header := header_of(str(_file("m.gguf", data)))) is None:
        return
    spec = EngineSpec(name="m", engine="llama.cpp", weights=Weights(embedder="m.gguf"), options=GgufOptions())
    card = read_card(header, spec, spec.flags, Path())
    route_pb2.ModelCard(
        family=card.family, parameter_size=card.parameter_size[:100], quantization=card.quantization
    )
    msgspec.json.encode({"model_info": card.info, "template": card.template})
    flags = server_flags(spec, "", header)[0]
    assert (
        buffers(
            header,
            LLAMA_CPP.parse(flags * (variant % 2)),
            on_gpu=bool(variant & 2),
            has_all_logits=bool(variant & 4),
        ).total
        >= 0
    )


def envelope(variant, data):
    """The first line is a client's request, and the rest a server's result. Every answer is JSON."""
    body, _, result = data.partition(b"\n")
    rpc_id = NULL_ID
    try:
        decoded = [] if is_too_deep(body) else mcp_envelope.decode(body)
        for one in (
            (mcp_envelope.decode(bytes(item)) for item in decoded) if isinstance(decoded, list) else [decoded]
        ):
            if isinstance(one, list):
                continue
            rpc_id = mcp_envelope.usable_id(one) or NULL_ID
            if message := mcp_envelope.check(one, MODERN_HEADERS if variant % 2 else {}):
                _require_json(mcp_results.handshake_result(message))
                if message.method == "tools/call":
                    _require_json(mcp_results.call_result(message, result))
                elif message.method in mcp_envelope.METHODS:
                    _require_json(mcp_results.method_result(message, result))
                _require_json(mcp_results.relayed_error(message, result)[1])
    except RequestError as error:
        assert isinstance(error, RpcError) or error.status == 502
        _require_json(msgspec.json.encode(mcp.API.error(error, rpc_id)))


def rewriter(variant, data):
    """Only the model's name changes, and where a stream is cut changes nothing."""

    def relayed(pieces):
        renamer, meter = (
            ReplyRewriter("public", LIMIT),
            StreamMeter(route_at("/v1/chat/completions").usage, hides_usage=True),
        )
        lines = [*map(renamer.feed, pieces), renamer.finish()]
        sent = [meter.feed(each, end=False) for each in lines] + [meter.feed(b"", end=True)]
        assert min(meter.tokens(b"{}")) >= 0
        return b"".join(sent)

    assert relayed(_pieces(data, variant + 1)) == relayed([data])
    reply = ReplyRewriter("public", LIMIT).body(data)
    if is_too_deep(data):
        return
    try:
        before = msgspec.json.decode(data, type=dict)
    except ValueError:
        return
    assert msgspec.json.decode(reply) == (before | {"model": "public"} if "model" in before else before)
    with suppress(RequestError):
        request = msgspec.json.decode(
            rewrite_request(data, "local", {"k": 1}, False, stream_options={"include_usage": True})
        )
        changed = {key: request[key] for key in ("chat_template_kwargs", "stream_options")}
        assert request == before | changed | {"model": "local"}


def translator(variant, data):
    """The first line is a request to Ollama's API, and the rest an engine's reply to it."""
    body, _, reply = data.partition(b"\n")
    path, dialect = OLLAMA_PATHS[variant % 4], list(ENGINES.values())[variant // 4 % len(ENGINES)].dialect
    stopwatch = Stopwatch(lambda: 1.0, 0)

    def unexpected(text):
        return RequestError(text.decode(errors="replace"))

    def translated(asked: Translation, pieces):
        replies = Replies(asked, "m", stopwatch, LIMIT, unexpected)
        with suppress(RequestError):
            return b"".join([*map(replies.feed, pieces), replies.finish()])

    with suppress(RequestError):
        if is_too_deep(body):
            return
        ollama.API.unloads(route_at(path), read_fields(body))
        asked = translate(route_at(path), body, dialect, ModelCard(context=4096, trained_context=8192))
        _require_json(asked.body)
        if "embed" in path:
            _require_json(translate_embeddings(asked, "m", stopwatch, unexpected, reply))
            return
        whole = translated(asked, [reply])
        assert translated(asked, _pieces(reply, variant // 24 + 1)) == whole
        for line in (whole or b"").split(b"\n")[:-1]:
            _require_json(line)
        _require_json(Replies(asked, "m", stopwatch, LIMIT, unexpected).body(reply))


def agent_translator(variant, data):
    """The first line is a request to Messages or Responses, and the rest an engine's reply to it."""
    body, _, reply = data.partition(b"\n")
    api, dialect = list(READERS)[variant % 2], list(ENGINES.values())[variant // 2 % len(ENGINES)].dialect

    def translated(pieces):
        with suppress(RequestError):
            return fed(reply_to(api, body), pieces)

    with suppress(RequestError):
        if is_too_deep(body):
            return
        chat, _ = READERS[api](body, "m")
        _require_json(for_engine(chat, dialect, ModelCard()).body)
        whole = translated([reply])
        assert translated(_pieces(reply, variant // 12 + 1)) == whole
        for event in re.findall(rb"(?m)^data: (.*)", whole or b"") if chat.stream else filter(None, [whole]):
            _require_json(event)
        reply_to(api, body).body(reply)


def infill(variant, data):
    """An engine's reply becomes JSON in either shape."""
    shape = InfillShape("m") if variant % 2 else CompletionShape({})
    with suppress(RequestError):
        reply = TextReply(shape, LIMIT, lambda text: RequestError(""))
        stream = b"".join([*map(reply.feed, _pieces(data, variant // 2 + 1)), reply.finish()])
        for event in re.findall(rb"(?m)^data: (\{.*)", stream):
            _require_json(event)
    with suppress(RequestError):
        _require_json(TextReply(shape, LIMIT, lambda text: RequestError("")).body(data))


@cache
def _node_config():
    _file("weights.gguf", b"GGUF")
    settings = {"mcp": {"enabled": True}, "auth": {"admin_keys": ["k" * 20]}, "backend": {"gpus": [0, 1]}}
    return read_config(_file("node.yaml", json.dumps(settings).encode()), environ={}).require_config()


def config(variant, data):
    """A bad file gives problems that can be printed and sent, and never an exception."""
    name = FILES[variant % 4]
    if name == "config.yaml":
        findings = read_config(_file(name, data), environ={})
        "".join([*map(str, findings.problems), *findings.warnings]).encode()
        return
    file = _file(f"kcpps/{name}", data)
    try:
        scan = ModelFolder(_node_config()).scan()
    finally:
        file.unlink()
    route_pb2.Model(error=scan.error("m"))
    if model := scan.models.get("m"):
        texts = [*model.warnings, *(f"{each.key} {each.message}" for each in scan.findings("m"))]
        route_pb2.Model(
            warnings=map(str, texts), toolsets=model.tools.toolsets, identity_parts=model.identity_parts
        )
    if model := scan.engine_models.get("m"):
        ENGINES[model.backend.engine].slots(model.backend, _node_config())
        if isinstance(model.backend.options, GgufOptions):
            server_flags(model.backend, "", None)


TARGETS = {
    target.__name__: target
    for target in (gguf, envelope, rewriter, translator, agent_translator, infill, config)
}


def run(target, data):
    if data:
        TARGETS[target](data[0], data[1:])
