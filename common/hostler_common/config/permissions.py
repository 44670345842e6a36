"""The rights, patterns and limits that an admin gives to a key or to a group, and their rules. No I/O."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hostler_common.config.values import AnyCase, CommaList

MAX_PATTERNS = 100
MAX_LIMIT = 10**15


def _pattern(pattern: str) -> str:
    if not pattern.isprintable():
        raise ValueError("must be printable text")
    if pattern == "!":
        raise ValueError("`!` excludes nothing; write a name after it, as in *,!billing")
    if re.search(r"[\s;]!", pattern):
        raise ValueError("put a comma before each exclusion, as in *,!billing")
    return re.sub(r"^!\s+", "!", pattern)


def _with_an_inclusion(patterns: list[str]) -> list[str]:
    if not patterns:
        raise ValueError("a list of patterns is empty; leave it out to allow everything")
    if all(pattern.startswith("!") for pattern in patterns):
        raise ValueError(f"it only excludes, and so allows nothing; write *,{patterns[0]}")
    return patterns


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    return value


Rights = Annotated[list[Annotated[Literal["inference", "tools", "monitor", "admin"], AnyCase]], CommaList]
Pattern = Annotated[str, Field(max_length=255), AfterValidator(_pattern)]
Patterns = Annotated[
    list[Pattern], Field(max_length=MAX_PATTERNS), CommaList, AfterValidator(_with_an_inclusion)
]
Limit = Annotated[int, Field(ge=1, le=MAX_LIMIT), BeforeValidator(_not_a_switch)]
Priority = Annotated[Literal["low", "normal", "high"], AnyCase]


class PermissionSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    allow: Rights = ["inference"]
    models: Patterns | None = Field(
        default=None, description="Left out, every model. `*` is any text, and a leading `!` excludes"
    )
    tools: Patterns | None = Field(default=None, description="Left out, every tool")
    requests_per_minute: Limit | None = None
    tokens_per_day: Limit | None = None
    concurrency: Limit | None = None
    priority: Priority = "normal"

    @model_validator(mode="after")
    def _can_be_obeyed(self) -> Self:
        if not self.allow:
            raise ValueError("`allow` is empty; give inference, tools, monitor or admin")
        if "admin" in self.allow and (self.models or self.tools):
            raise ValueError("an admin can make any key, so patterns would not hold it; drop them or `admin`")
        if self.tools and "tools" not in self.allow:
            raise ValueError("`tools` has patterns, but `allow` lacks the right `tools`; add it")
        return self
