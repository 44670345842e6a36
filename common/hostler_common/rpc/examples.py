"""The bodies of a node's calls about example requests, and the limits on them."""

from enum import IntEnum
from typing import Annotated

import msgspec

MAX_TOOLS = 10_000  # of one toolset or model
MAX_TOOL_NAME = 256
MAX_EXAMPLES = 20  # of one tool
MAX_EXAMPLE_CHARACTERS = 500
WRITE_SECONDS = 600  # for one tool, with the model's load

ToolName = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_TOOL_NAME, pattern=r"^[^\x00]*$")]
Version = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}$")]
Example = Annotated[str, msgspec.Meta(max_length=MAX_EXAMPLE_CHARACTERS)]


class Claim(IntEnum):
    """Whether a node may write for a version. A refusal is the status of the reply to its chat."""

    GRANTED = 200
    TAKEN = 202
    ALREADY_WRITTEN = 204


class ToolVersions(msgspec.Struct):
    """The tools that one toolset or model has now."""

    versions: Annotated[dict[ToolName, Version], msgspec.Meta(max_length=MAX_TOOLS)]


class StoredExamples(msgspec.Struct):
    """The store's examples, by tool. A tool that is left out has yet to be written for."""

    examples: dict[str, list[str]]


class Written(msgspec.Struct):
    """What a model wrote for one version of a tool."""

    examples: Annotated[list[Example], msgspec.Meta(max_length=MAX_EXAMPLES)]
    error: Annotated[str, msgspec.Meta(max_length=300, pattern=r"^[^\x00]*$")] = ""  # why there are none
