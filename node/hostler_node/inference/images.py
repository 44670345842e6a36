"""Finds out whether a request has an image, in any API's form. No I/O."""

import re
from collections.abc import Sequence

import msgspec

_PART_TYPES = ("image", "image_url", "input_image")
_POSSIBLE_IMAGE = re.compile(rb'image(?:s|_url)?"')


class _Node(msgspec.Struct):
    """A request, a message or a part of one. A tool's result is a part that has further parts."""

    type: str = ""
    images: list[msgspec.Raw] | None = None
    content: "list[_Node | str] | str | None" = None
    output: "list[_Node | str] | str | None" = None


class _Request(_Node):
    messages: list[_Node] | None = None
    input: list[_Node | str] | str | None = None


def has_images(body: bytes) -> bool:
    """A body of another shape has none here, and is left for the engine to refuse."""
    try:
        request = msgspec.json.decode(body, type=_Request) if _POSSIBLE_IMAGE.search(body) else _Request()
        return any(map(_has_image, ([request], request.messages, request.input)))
    except (ValueError, RecursionError):
        return False


def _has_image(items: Sequence[_Node | str] | None) -> bool:
    nodes = [item for item in items if isinstance(item, _Node)] if isinstance(items, list) else []
    return any(
        node.type in _PART_TYPES or node.images or _has_image(node.content) or _has_image(node.output)
        for node in nodes
    )
