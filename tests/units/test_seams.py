"""Nothing outside a seam knows an engine's name, an API's path, or another package's private module."""

import ast
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

from hostler_common.apis.registry import APIS
from hostler_common.spec.engines import ENGINE_INFO

ROOT = Path(__file__).parents[2]
SOURCES = {
    file.relative_to(ROOT / top).as_posix(): ast.parse(file.read_bytes())
    for top in ("common", "master", "node", "cli")
    for file in (ROOT / top).rglob("*.py")
    if "_pb2" not in file.name
}

MAY_NAME_ENGINES = (
    "hostler_node/engines/*",
    "hostler_node/readers/kcpps*",
    "hostler_common/spec/engines.py",
    "hostler_common/spec/engine_flags.py",
    # These read the keys of a model's document and of the router's YAML, some of which are an engine's.
    "hostler_common/spec/document.py",
    "hostler_common/config/settings.py",
    "hostler_common/config/file.py",
    # These write such files for the user.
    "hostler_cli/starter*",
    "hostler_cli/demo.py",
    "hostler_cli/main.py",  # It has the demo's option --llama-server.
    "hostler_common/apis/*",  # KoboldAI's API has the name of its engine.
)
# The demo is a client and an engine, which both speak the APIs from outside.
MAY_NAME_PATHS = ("hostler_common/apis/*", "hostler_node/inference/ollama/*", "hostler_cli/demo*")

# `command` and `external` are everyday words too, so they count only where an engine is compared to them.
EVERYDAY = {"command", "external"}
ENGINE_WORDS = {
    word
    for engine in ENGINE_INFO.values()
    for name in (engine.name, engine.backend_mode, *engine.spellings)
    for word in [re.match("[a-z]+", name)[0]]
} - EVERYDAY
_PATHS = {path for api in APIS for path in (*(route.path for route in api.routes), *api.absent)}
_PATHS |= {"/v1/models", "/api/tags", "/api/ps", "/api/show", "/api/version", "/router/mcp"}


def identifiers_and_keys(tree):
    """Yields all that code can act on. A text with a space in it is prose, which may name anything."""
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "arg", "module", "value"):
            if isinstance(text := getattr(node, field, None), str) and " " not in text:
                yield text


def engine_names(tree):
    for text in identifiers_and_keys(tree):
        words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)}
        if words & ENGINE_WORDS:
            yield text
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and re.search(r"engine\b", ast.unparse(node.left)):
            yield from EVERYDAY.intersection(identifiers_and_keys(ast.Tuple(node.comparators)))


def api_paths(tree):
    for text in identifiers_and_keys(tree):
        is_ours = text.startswith("/router/v1/")
        if not is_ours and any(path in text for path in _PATHS):
            yield text


def private_imports(tree, package):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if name.partition(".")[0] != package and re.search(r"\._(?!_)", name):
                    yield name


def found_outside(allowed, search):
    found = {
        file: sorted(set(search(tree)))
        for file, tree in SOURCES.items()
        if not any(fnmatch(file, pattern) for pattern in allowed)
    }
    return {file: names for file, names in found.items() if names}


def test_only_the_engines_and_their_readers_name_an_engine():
    assert found_outside(MAY_NAME_ENGINES, engine_names) == {}


def test_only_an_apis_module_and_its_translator_name_its_paths():
    assert found_outside(MAY_NAME_PATHS, api_paths) == {}


def test_no_package_imports_a_private_module_of_another():
    found = {file: list(private_imports(tree, file.partition("/")[0])) for file, tree in SOURCES.items()}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "code",
    [
        'spec.engine == "vllm"',
        'spec.engine in ("external", "other")',
        "config.kobold.multiuser",
        'mode.startswith("llama_sdcpp")',
        "from hostler_node.engines.llama_cpp import ENGINE",
        "isinstance(backend, KoboldCpp)",
    ],
)
def test_an_engines_name_is_found(code):
    assert list(engine_names(ast.parse(code)))


@pytest.mark.parametrize("code", ['path == "/v1/messages"', 'f"{url}/api/chat"', 'get("/router/mcp?model=")'])
def test_an_apis_path_is_found(code):
    assert list(api_paths(ast.parse(code)))


@pytest.mark.parametrize(
    "code",
    [
        "import mcp_tool_router._router",
        "from mcp_tool_router import _tools",
        "from mcp_tool_router._tools import Tool",
    ],
)
def test_a_private_import_is_found(code):
    assert list(private_imports(ast.parse(code), "hostler_node"))
