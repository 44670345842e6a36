"""Parses YAML into nodes, which keep each scalar as typed: `0123` and `no` stay text. No I/O."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard, get_args, get_origin

import yaml
from pydantic import BaseModel

from hostler_common.text import fold_key, join_surrogates

MAX_FILE_BYTES = 1024 * 1024
MAX_NESTED_VALUES = 10_000  # under one key. The file's size does not bound them, as YAML's aliases repeat


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """Joins the two halves in which JSON escapes an emoji, which PyYAML leaves apart."""
        node = super().compose_scalar_node(anchor)
        try:
            node.value = join_surrogates(node.value)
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


def _is_unset(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and (node.tag.endswith(":null") or node.value == "")


def _has_tag(node: yaml.Node) -> bool:
    """YAML takes a word that begins with `!` for a tag, and leaves it out of the value."""
    return any(
        each.tag.startswith("!") for each in (node.value if isinstance(node, yaml.SequenceNode) else [node])
    )


def _plain_value(node: yaml.Node) -> str | list[object] | dict[str, object]:
    """Returns a string or a list of strings. Anything deeper becomes {}, which no key accepts."""
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else {} for item in node.value]
    return str(node.value) if isinstance(node, yaml.ScalarNode) else {}


def _nested_value(node: yaml.Node) -> str | list[object] | dict[str, object]:
    """Returns a plain value or a mapping, alone or in a list. Raises ValueError with the remedy."""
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


@dataclass(frozen=True)
class SettingsReader:
    """Reads a YAML mapping into plain values for a pydantic model, in any letter case and separator."""

    on_fault: Callable[[str, str], None]  # It is given the key and the message.
    on_unknown: Callable[[str, str, int, list[str]], None]  # The section, the key, its line, the known keys.
    nested: Collection[str]  # The keys whose inner keys are the user's own.
    other_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By section, beside its fields.

    def read(self, node: yaml.Node, model: type[BaseModel], section: str = "") -> dict[str, Any]:
        """`section` is the mapping's path with a final dot, or empty at the top of the file."""
        if not isinstance(node, yaml.MappingNode):
            self.on_fault(section.rstrip("."), "must hold `key: value` lines")
            return {}
        known = [name for name, each in model.model_fields.items() if not each.exclude]
        spellings = {fold_key(name): name for name in (*known, *self.other_keys.get(section, ()))}
        values: dict[str, Any] = {}
        seen = set()
        for key, value in node.value:
            typed = key.value[:200] if isinstance(key, yaml.ScalarNode) else "?"
            line = key.start_mark.line + 1 if key.start_mark else 0  # A declaration has no lines.
            if (name := spellings.get(fold_key(typed))) is None:
                self.on_unknown(section, typed, line, known)
            elif name in seen:
                self.on_fault(section + typed, f"appears again{f' on line {line}' if line else ''}; keep one")
            elif _has_tag(value):
                self.on_fault(section + name, "YAML drops a word that begins with !; put the value in quotes")
            elif not _is_unset(value):
                try:
                    values[name] = self._value(value, model, section, name)
                except ValueError as error:
                    self.on_fault(section + name, str(error))
            seen.add(name)
        return values

    def _value(self, node: yaml.Node, model: type[BaseModel], section: str, name: str) -> object:
        if section + name in self.nested:
            return _nested_value(node)
        annotation = model.model_fields[name].annotation if name in model.model_fields else None
        if get_origin(annotation) is dict and _is_section(inner := get_args(annotation)[1]):
            return self._named_sections(node, inner, f"{section}{name}.")
        for kind in (annotation, *get_args(annotation)):
            if _is_section(kind):
                return self.read(node, kind, f"{section}{name}.")
        return _plain_value(node)

    def _named_sections(self, node: yaml.Node, model: type[BaseModel], section: str) -> dict[str, Any]:
        """Reads sections of one kind, whose names are the user's own. Raises ValueError with the remedy."""
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("must hold `name: {key: value}` lines")
        sections = {}
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"
            if name in sections:
                raise ValueError(f"{name[:200]} appears again on line {key.start_mark.line + 1}; keep one")
            sections[name] = {} if _is_unset(value) else self.read(value, model, f"{section}{name[:200]}.")
        return sections


def _is_section(kind: object) -> TypeGuard[type[BaseModel]]:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)
