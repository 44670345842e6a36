"""The translator of each API that an engine may lack."""

from hostler_common.apis import ollama
from hostler_common.apis.base import Api
from hostler_node.inference.ollama import translator as from_ollama
from hostler_node.inference.relay import Translator

TRANSLATORS: dict[Api, Translator] = {ollama.API: from_ollama.answer}
