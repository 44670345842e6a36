"""Prints, one a line, every name that a program may rely on in the Hostler that Python finds."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import typer.main
from pydantic import BaseModel

import mcp_tool_router
from hostler_cli.main import app
from hostler_common import errors, route_pb2
from hostler_common.config import Config


def library():
    public = [info.name for info in pkgutil.iter_modules(mcp_tool_router.__path__) if info.name[0] != "_"]
    for module in (mcp_tool_router, *(importlib.import_module(f"mcp_tool_router.{name}") for name in public)):
        for name, value in vars(module).items():
            if name[0] != "_" and getattr(value, "__module__", "").startswith("mcp_tool_router"):
                yield from callables(f"library {module.__name__}.{name}", value)


def callables(name, value):
    yield name
    if inspect.isfunction(value):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
            yield f"{name}({parameter.name}, {place})"
    elif inspect.isclass(value):
        for attribute, member in vars(value).items():
            if attribute == "__init__" or attribute[0] != "_":
                yield from callables(f"{name}.{attribute}", member)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for parameter in command.params for flag in parameter.opts)


def config_keys(section=Config, prefix="config "):
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from config_keys(kind, f"{prefix}{name}.")


def node_route():
    for message in route_pb2.DESCRIPTOR.message_types_by_name.values():
        yield from (f"grpc {field.full_name} {field.number} {field.type}" for field in message.fields)
    yield from (f"grpc {name} {number}" for name, number in route_pb2.Operation.items())


def error_codes():
    for kind in vars(errors).values():
        if inspect.isclass(kind) and issubclass(kind, errors.Refusal):
            yield f"error {kind.code} {kind.status}"


def loggers():
    for package in ("hostler_common", "hostler_master", "hostler_node", "hostler_cli", "mcp_tool_router"):
        for file in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
            yield from (f"logger {name}" for name in re.findall(r'getLogger\("(.+?)"\)', file.read_text()))


if __name__ == "__main__":
    for names in (library, commands, config_keys, node_route, error_codes, loggers):
        print(*names(), sep="\n")
