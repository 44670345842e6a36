"""Parses YAML into nodes, which keep each scalar as typed: `0123` and `no` stay text. No I/O."""

import re
from typing import Any

import yaml

MAX_FILE_BYTES = 1024 * 1024
MAX_NESTED_VALUES = 10_000  # under one key. The file's size does not bound them, as YAML's aliases repeat


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
        node = super().compose_scalar_node(anchor)
        try:
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise yaml.MarkedYAMLError(None, None, "an escape is half a character", node.start_mark) from None
        return node


def compose(data: bytes, meant_as: str) -> yaml.Node:
    """Raises ValueError with the remedy. `meant_as` completes "is this ...?"."""
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"is larger than 1 MiB; is this {meant_as}?")
    try:
        document: yaml.Node | None = yaml.compose(data, _Loader)
    except yaml.MarkedYAMLError as error:
        # PyYAML quotes the text near the fault, which may be a key.
        cause = re.sub(r"'[^']{4,}'", "...", error.problem or "")
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(
            f"line {line}: not valid YAML ({cause}); check quotes, and indent with spaces"
        ) from None
    except yaml.YAMLError:
        raise ValueError("is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError(f"is nested too deeply; is this {meant_as}?") from None
    return document or yaml.MappingNode("", [])


def is_unset(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and (node.tag.endswith(":null") or node.value == "")


def plain_value(node: yaml.Node) -> str | list[object] | dict[str, object]:
    """A string or a list of strings. Anything deeper becomes {}, which no key accepts."""
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else {} for item in node.value]
    return str(node.value) if isinstance(node, yaml.ScalarNode) else {}


def nested_value(node: yaml.Node) -> str | list[object] | dict[str, object]:
    """As `plain_value`, but with keys and values, alone or in a list. Raises ValueError with the remedy."""
    room = MAX_NESTED_VALUES

    def value_of(node: yaml.Node, depth: int) -> str | list[object] | dict[str, object]:
        nonlocal room
        room -= 1
        if room < 0:
            raise ValueError(f"has more than {MAX_NESTED_VALUES} values; remove some")
        if isinstance(node, yaml.ScalarNode) or not depth:
            return str(node.value) if isinstance(node, yaml.ScalarNode) else {}
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, depth - 1) for item in node.value]
        members: dict[str, object] = {}
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"
            if name in members:
                raise ValueError(f"{name[:200]} appears again on line {key.start_mark.line + 1}; keep one")
            members[name] = value_of(value, depth - 1)
        return members

    return value_of(node, 2)
