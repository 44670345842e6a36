"""Drives the translators of Messages and Responses with no server."""

import json

from hostler_common.errors import BackendFailed
from hostler_node.engines.registry import ENGINES
from hostler_node.inference.anthropic import requests as from_anthropic
from hostler_node.inference.chat.reply import ChatReply
from hostler_node.inference.chat.request import check_for_model, for_engine
from hostler_node.inference.responses import requests as from_responses
from hostler_node.models.card import ModelCard

READERS = {"messages": from_anthropic.read, "responses": from_responses.read}
LIMIT = 1 << 20
ANY_MODEL = ModelCard()


def sent(api, body, dialect="vllm", card=ANY_MODEL):
    """The chat that an engine is sent. `dialect` may be an engine's name."""
    chat, _ = READERS[api](json.dumps(body).encode(), "m")
    check_for_model(chat, card)
    dialect = ENGINES[dialect].dialect if isinstance(dialect, str) else dialect
    return json.loads(for_engine(chat, dialect, card).body)


def reply_to(api, body):
    """Its ID and its time are always the same."""
    chat, writer = READERS[api](body, "m")
    writer.reply_id = "id_1"
    if api == "responses":
        writer._repeated["created_at"] = 1
    return ChatReply(
        chat, writer, lambda: 11, LIMIT, lambda text: BackendFailed(text.decode(errors="replace"))
    )


def fed(reply, chunks):
    """What the client gets, without keepalives, whose number depends on the chunks."""
    pieces = [reply.feed(chunk) for chunk in chunks if not reply.is_done]
    return b"".join([*(piece for piece in pieces if piece != reply._writer.keepalive), reply.finish()])


def events_in(stream):
    return [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: ")]
