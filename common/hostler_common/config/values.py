"""Parses the kinds of value that settings have, such as addresses, durations and paths."""

import os
import re
import shutil
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
)

from hostler_common.config.paths import resolve_path
from hostler_common.sizes import parse_size

ROUTE_PORT = 8081
NODE_ID = re.compile(r"[\w.@:-]{1,128}")
DNS_NAME = r"[a-z\d][a-z\d-]{0,62}(\.[a-z\d][a-z\d-]{0,62})*"
MAX_LABELS = 64
MAX_FALLBACKS = 16

_LABEL = re.compile(r"[\w./@:+-]{1,128}")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*"


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def from_this_host(self) -> "Address":
        """Where a listener on this address is reached."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object, default_port: int | None = None) -> Address:
    remedy = "must be host:port, such as 127.0.0.1:8080 or [::1]:8080"
    if not isinstance(value, str) or re.search(r"[/@\s]", value.strip()):
        raise ValueError(remedy)
    try:
        parts = urlsplit(f"//{value.strip()}")
        port = default_port if parts.port is None else parts.port
    except ValueError:
        raise ValueError(remedy) from None
    if not port:
        raise ValueError(remedy)
    return Address(parts.hostname or "0.0.0.0", port)


def parse_duration(value: object) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        text += "s"
    if not re.fullmatch(f"({_DURATION_PART})+", text):
        raise ValueError("must be a duration such as 30s, 15m, 1h30m or 7d")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))
    if seconds <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_items(value: object) -> object:
    return re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value


def _comma_items(value: object) -> object:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        return value
    return list(dict.fromkeys(item.strip() for part in parts for item in part.split(",") if item.strip()))


def _as_sizes(value: object) -> object:
    """Splits a list of sizes. A comma between digits may be a decimal one, and is left to be refused."""
    return re.split(r"(?<=[A-Za-z])[\s,;]+", value.strip()) if isinstance(value, str) else value


def _location(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be a path")
    assert info.context is not None
    return resolve_path(value, info.context["base"], windows=info.context["windows"])


def _program(value: object, info: ValidationInfo) -> Path:
    path = _location(value, info)
    is_bare_name = not re.search(r"[/\\]", str(value))
    return Path(shutil.which(str(value)) or path) if is_bare_name and not os.path.exists(path) else path


def _network(value: object) -> IPv4Network | IPv6Network:
    try:
        return ip_network(str(value).strip(), strict=False)
    except ValueError:
        raise ValueError("must be a network such as 10.0.0.0/8") from None


def _origin(value: str) -> str:
    """Normalizes an origin as a browser sends it: in lower case, in ASCII, and without a default port."""
    origin = value.strip().lower()
    if origin == "null":
        raise ValueError("must not be null, which any site can send; serve the page from an address")
    if not (found := re.fullmatch(r"([a-z][a-z\d+.-]*)://([^/\s*]+)/?|(file):///?", origin)):
        raise ValueError(
            "must be an origin with no path or *, such as https://llm.example.com or app://notes"
        )
    scheme, host = found[1] or found[3], found[2] or ""
    host = host.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
    with suppress(UnicodeError):
        name, port = re.split(r"(?=:\d+$)|$", host, maxsplit=1)
        host = name.encode("idna").decode() + port
    return f"{scheme}://{host}"


def _base_url(value: str) -> str:
    """Normalizes a URL that paths are added to, as a browser would, and without a final slash."""
    found = re.fullmatch(r"(?i)(https?://[^/\s?#@*\"]+)((?:/[\w.~%@:+-]*)*)", value.strip(), re.ASCII)
    try:
        if found and urlsplit(found[1]).hostname and urlsplit(found[1]).port != 0:
            return _origin(found[1]) + found[2].rstrip("/")
    except ValueError:
        pass
    raise ValueError(
        "must be a URL with no query, such as https://llm.example.com or https://example.com/llm"
    )


def _host(value: str) -> str:
    """Normalizes a host name as a certificate has it: in lower case, and in ASCII."""
    host = value.strip().lower()
    with suppress(ValueError):
        return str(ip_address(host.strip("[]")))
    with suppress(UnicodeError):
        if re.fullmatch(DNS_NAME, name := host.removesuffix(".").encode("idna").decode()):
            return name
    raise ValueError("must be a host's name or address, such as llm.example.com, with no scheme, port or *")


def no_listener_flags(arguments: list[str]) -> list[str]:
    for argument in arguments:
        flag = re.split(r"[=\s]", argument)[0].replace("_", "-")
        if flag in {"--host", "--port", "--port-param", "--listen-ip", "--listen-port"}:
            raise ValueError(f"remove {flag}: Hostler gives each backend a loopback port")
    return arguments


def parse_labels(value: object) -> dict[str, str]:
    """Parses labels from a mapping, or from `name=value` items."""
    if isinstance(items := _as_items(value), list):
        value = {name: text for name, _, text in (str(item).partition("=") for item in items)}
        if len(value) < len(items):
            raise ValueError("gives a label twice; keep one")
    if not isinstance(value, dict) or not all(
        isinstance(text, str) and _LABEL.fullmatch(text) for pair in value.items() for text in pair
    ):
        raise ValueError("must be labels such as {gpu: h100}, each with one value and no spaces")
    if len(value) > MAX_LABELS:
        raise ValueError(f"has more than {MAX_LABELS} labels; remove some")
    return value


def _aliases(value: object) -> dict[str, list[str]]:
    if not isinstance(value, dict):
        raise ValueError("must hold `name: ID` or `name: [ID, ID]` lines, such as `gpt-4o: qwen`")
    aliases = {}
    for name, given in value.items():
        ids = [part.strip() for part in given.split(",")] if isinstance(given, str) else given
        if not (isinstance(ids, list) and 0 < len(ids) <= MAX_FALLBACKS and all(map(_is_id, [name, *ids]))):
            raise ValueError(f"{name[:200]} must name a model's ID, or a list of up to {MAX_FALLBACKS}")
        aliases[name] = list(dict.fromkeys(ids))
    for name, ids in aliases.items():
        # An alias that lists its own name gives a real model its fallbacks, so that name is an ID too.
        if chained := next((other for other in ids if other not in aliases.get(other, [other])), None):
            raise ValueError(f"{name} names the alias {chained}; name that alias's models in its place")
    return aliases


def _size_or_zero(value: object) -> int:
    if re.fullmatch(r"(?i)0+(\.0+)?\s*([kmgt]i?b?)?", str(value).strip()):
        return 0
    try:
        return parse_size(value)
    except ValueError as error:
        raise ValueError(f"{error}, or 0 for none") from None


def _is_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 255 and value.isprintable()


AsItems = BeforeValidator(_as_items)
CommaList = BeforeValidator(_comma_items)  # ["a", "b"], "a,b" and ["a, b"] are the same
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Duration = Annotated[float, PlainValidator(parse_duration)]
Size = Annotated[int, PlainValidator(parse_size)]
SizeOrZero = Annotated[int, PlainValidator(_size_or_zero)]
Location = Annotated[Path, PlainValidator(_location)]
Listener = Annotated[Address, PlainValidator(lambda value: parse_address(value))]
MasterAddress = Annotated[Address, PlainValidator(lambda value: parse_address(value, ROUTE_PORT))]
Network = Annotated[IPv4Network | IPv6Network, PlainValidator(_network)]
Keys = Annotated[list[str], BeforeValidator(_as_list), Field(repr=False)]
Hosts = Annotated[list[Annotated[str, AfterValidator(_host)]], AsItems]
ExtraArgs = Annotated[list[str], AfterValidator(no_listener_flags)]
Megabytes = Annotated[float, Field(gt=0, le=1024 * 1024)]
Sizes = Annotated[list[Size], BeforeValidator(_as_sizes)]
ProgramPath = Annotated[Path, PlainValidator(_program)]
Origins = Annotated[list[Annotated[str, AfterValidator(_origin)]], AsItems]
BaseUrl = Annotated[str, AfterValidator(_base_url)]
Aliases = Annotated[dict[str, list[str]], PlainValidator(_aliases)]
Labels = Annotated[dict[str, str], PlainValidator(parse_labels)]
