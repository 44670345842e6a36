"""The `mcp_servers` entries of a model, and the rules that they obey."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from hostler_common.validation import fold_key
from hostler_node.system.secret_values import (
    secrets_in_arguments,
    secrets_in_settings,
    secrets_in_text,
    secrets_in_variables,
)

Text = Annotated[str, StringConstraints(strict=True)]


class Definition(BaseModel):
    """Unknown keys are kept, for the backend."""

    model_config = ConfigDict(extra="allow", frozen=True)

    command: Text | None = None
    args: list[Text] | None = None
    env: dict[str, Text] | None = None
    cwd: Text | None = None
    url: Text | None = None
    headers: dict[str, Text] | None = None

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        for key in self.model_extra or {}:
            if fold_key(key) in Definition.model_fields:
                raise ValueError(f"write {key} as {fold_key(key)}")
        if (self.command is None) == (self.url is None):
            raise ValueError("needs exactly one of command and url")
        if self.url is None:
            self._check_stdio()
        else:
            self._check_http(self.url)
        return self

    def _check_stdio(self) -> None:
        env = self.env or {}
        if not (self.command or "").strip():
            raise ValueError("command is blank; name a program")
        if self.headers:
            raise ValueError("headers go with url; give a command its secrets in env")
        if any(not name or "=" in name for name in env):
            raise ValueError('an env name is blank or holds \'=\'; write each as "NAME": "value"')
        if any("\0" in text for text in (self.command or "", *(self.args or []), *env, *env.values())):
            raise ValueError("holds a NUL character; remove it")

    def _check_http(self, url: str) -> None:
        if self.args or self.env:
            raise ValueError("args and env go with command; give a url its secrets in headers")
        if not re.fullmatch(r"https?://[^\s/?#]+[^\s#]*", url, re.IGNORECASE):
            raise ValueError("url must start with http:// or https:// and have no #fragment")
        for name, value in (self.headers or {}).items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or re.search(r"[^\t -~]", value):
                raise ValueError("headers must be printable ASCII on one line, with no colon in a name")

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in self.model_dump().items() if value is not None}

    def secrets(self) -> Iterator[str]:
        yield from secrets_in_arguments([self.command or "", *(self.args or [])])
        yield from secrets_in_variables(self.env or {})
        yield from secrets_in_variables(self.headers or {})
        yield from secrets_in_settings(self.model_extra)
        if self.url:
            yield self.url
            yield from secrets_in_text(self.url)


class ServerEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: Text
    definition: Definition

    @model_validator(mode="after")
    def _named(self) -> Self:
        if not self.name.strip():
            raise ValueError("name is blank; give the server a name")
        return self
