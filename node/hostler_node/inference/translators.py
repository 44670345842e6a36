"""The translator of each API that an engine may lack, or serve only in part."""

from functools import partial

from hostler_common.apis import anthropic, infill, ollama, openai, responses
from hostler_common.apis.base import Api
from hostler_node.inference.anthropic import requests as from_anthropic
from hostler_node.inference.chat import translator as to_chat
from hostler_node.inference.dimensions import answer_embeddings
from hostler_node.inference.infill.translator import answer_completion, answer_infill
from hostler_node.inference.ollama import translator as from_ollama
from hostler_node.inference.relay import Relay, Translator
from hostler_node.inference.responses import requests as from_responses

# Every engine has these routes, but may drop one of their fields in silence.
_COMPLETED: dict[object, Translator] = {
    openai.COMPLETIONS: answer_completion,
    openai.EMBEDDINGS: answer_embeddings,
}


async def _answer_openai(relay: Relay) -> None:
    await _COMPLETED.get(relay.route, Relay.answer_untranslated)(relay)


TRANSLATORS: dict[Api, Translator] = {
    openai.API: _answer_openai,
    anthropic.API: partial(to_chat.answer, from_anthropic.read, {}),
    responses.API: partial(to_chat.answer, from_responses.read, {"object": "response.input_tokens"}),
    ollama.API: from_ollama.answer,
    infill.API: answer_infill,
}
