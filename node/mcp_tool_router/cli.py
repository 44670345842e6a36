"""The `mcp-tool-router` command."""

import argparse
import asyncio
import dataclasses
import io
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mcp_tool_router import __version__, embedders
from mcp_tool_router._examples import Examples, some_of
from mcp_tool_router._examples_file import load_examples
from mcp_tool_router._extras import import_extra
from mcp_tool_router._files import load_cases, load_log, load_tools
from mcp_tool_router._replay import compared, replay
from mcp_tool_router._router import ToolRouter
from mcp_tool_router._tools import read_tool
from mcp_tool_router._variables import API_KEY_VARIABLE, KEY_VARIABLE
from mcp_tool_router.evaluate import Report, evaluate

PROGRESS_AFTER_SECONDS = 1


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    options = _parser().parse_args(argv)
    try:
        return {"eval": _evaluate, "serve": _serve, "examples": _write_examples}[options.command](options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _file(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("must name a file")
    return Path(text).expanduser()  # a client's config goes through no shell


def _between(low: float, high: float, kind: Callable[[str], float] = float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be between {low} and {high}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mcp-tool-router", description="Send an LLM only the tools that matter."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    measure = commands.add_parser("eval", help="measure routing on labelled questions")
    write = commands.add_parser("examples", help="have a language model write example requests for each tool")
    for command in (measure, write):
        source = command.add_mutually_exclusive_group(required=True)
        source.add_argument("--tools", metavar="FILE", help="a JSON list of tools")
        source.add_argument(
            "--config", metavar="FILE", help="an MCP client's config, whose servers are asked"
        )

    write.add_argument(
        "--url", required=True, help=f"an OpenAI-compatible base URL; its key goes in {API_KEY_VARIABLE}"
    )
    write.add_argument("--model", required=True, metavar="ID")
    write.add_argument(
        "--out", type=_file, required=True, metavar="FILE", help="JSON Lines; what it has already is kept"
    )
    write.add_argument("--jobs", type=_between(1, 64, int), default=4, help="requests at once (default: 4)")

    measure.add_argument(
        "--cases", metavar="FILE", required=True, help="CSV or JSONL with question and expected"
    )
    measure.add_argument(
        "--log",
        metavar="FILE",
        help="JSONL or CSV with query and tools: measure before and after learning it",
    )
    measure.add_argument("--max-tools", type=int, default=12, help="also the k of recall@k (default: 12)")
    measure.add_argument("--always-include", type=_names, default=[], metavar="A,B", help="tools always sent")
    measure.add_argument("--on-no-match", choices=["all", "pinned"], default="all")
    measure.add_argument("--min-recall", type=_between(0, 1), help="exit with 1 below this, from 0 to 1")
    measure.add_argument("--show-misses", type=int, default=10, metavar="N")
    measure.add_argument("--json", action="store_true", help="print the report as JSON")

    serve = commands.add_parser("serve", help="put MCP servers behind search_tools and call_tool")
    serve.add_argument("--config", metavar="FILE", required=True, help="an MCP client's config")
    serve.add_argument("--max-results", type=int, default=8)
    serve.add_argument(
        "--always-visible", type=_names, default=[], metavar="A,B", help="tools that stay listed"
    )
    serve.add_argument("--learn", type=_file, metavar="FILE", help="learn from calls, and keep that here")
    serve.add_argument("--transport", choices=["stdio", "http"], default="stdio")
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=_between(1, 65535, int), default=8000)
    serve.add_argument(
        "--key", default=os.environ.get(KEY_VARIABLE, ""), help=f"for HTTP; safer in {KEY_VARIABLE}"
    )

    for command in (measure, serve):
        command.add_argument(
            "--examples", type=_file, metavar="FILE", help="example requests: JSONL with tool and questions"
        )
        command.add_argument("--match", choices=["exact", "prefix", "fuzzy"], default="fuzzy")
        command.add_argument(
            "--semantic",
            nargs="?",
            const=embedders.DEFAULT_SENTENCE_MODEL,
            metavar="MODEL",
            help="match by meaning too",
        )
        command.add_argument(
            "--embedder",
            type=str.lower,
            choices=embedders.NAMES,
            help="what runs the model; this alone turns meaning on (default: sentence-transformers)",
        )
        command.add_argument(
            "--min-similarity", type=_between(-1, 1), help="the least cosine that counts as a match"
        )
    return parser


def _ranking_options(options: argparse.Namespace) -> dict[str, Any]:
    has_meaning = options.semantic or options.embedder
    embed = embedders.named_embedder(options.embedder, options.semantic) if has_meaning else None
    if embed is not None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        embed = embedders.stored_embedder(embed, cache / "mcp-tool-router/tool-vectors.db")
    return {"match": options.match, "embed": embed, "min_similarity": options.min_similarity}


def _catalog(options: argparse.Namespace) -> list[Any]:
    if options.tools is not None:
        tools = load_tools(options.tools)
        for number, tool in enumerate(tools, 1):
            read_tool(tool, f"{options.tools}, tool {number}: ")
        return tools
    import_extra("fastmcp", "fastmcp")
    from mcp_tool_router._client_config import load_servers
    from mcp_tool_router._upstreams import fetch_tools

    return asyncio.run(fetch_tools(load_servers(Path(options.config), os.environ, needs_all=True)))


def _examples_for(tools: Sequence[Any], examples: Examples, file: Path) -> Examples:
    """Returns the examples of these tools, and warns of the others, as a file may be out of date."""
    if not examples:
        return {}
    known = {read_tool(tool).name for tool in tools}
    if unknown := examples.keys() - known:
        skipped = f"skipped the examples of {len(unknown)} tools that the catalog lacks: {some_of(unknown)}"
        print(f"warning: {file}: {skipped}", file=sys.stderr)
    return {name: requests for name, requests in examples.items() if name in known}


def _write_examples(options: argparse.Namespace) -> int:
    from mcp_tool_router._examples_command import ChatModel, report, write_examples

    model = ChatModel(options.url, options.model, os.environ.get(API_KEY_VARIABLE, "").strip())
    progress = _progress_bar() if sys.stderr.isatty() else None
    return report(write_examples(_catalog(options), model, options.out, options.jobs, progress), options.out)


def _evaluate(options: argparse.Namespace) -> int:
    cases = load_cases(options.cases)
    log = None if options.log is None else load_log(options.log)
    examples = load_examples(options.examples) if options.examples else {}
    tools = _catalog(options)
    if not (usable := _examples_for(tools, examples, options.examples)) and examples:
        raise ValueError(f"{options.examples}: none of its tools is in the catalog; names are case-sensitive")
    router = ToolRouter(
        tools,
        max_tools=options.max_tools,
        always_include=options.always_include,
        on_no_match=options.on_no_match,
        examples=usable,
        **_ranking_options(options),
    )
    progress = _progress_bar() if sys.stderr.isatty() else None
    report = evaluate(router, cases, progress=progress)
    fields, text = _fields(report), report.format(options.show_misses)
    if log is not None:
        replayed, before = replay(router, log, cases, progress), report
        report = evaluate(router, cases, progress=progress)
        fields = _fields(report) | {"before": fields, "log": replayed._asdict()}
        text = f"{compared(before, report, replayed)}\n\nAfter:\n{report.format(options.show_misses)}"
    print(json.dumps(fields, indent=2) if options.json else text)
    if options.min_recall is not None and report.recall < options.min_recall:
        print(f"FAIL: recall {report.recall:.1%} is below {options.min_recall:.1%}", file=sys.stderr)
        return 1
    return 0


def _fields(report: Report) -> dict[str, Any]:
    misses = [
        {"question": case.question, "expected": case.expected, "dropped": lost}
        for case, lost in report.misses
    ]
    derived = {"recall": report.recall, "payload_reduction": report.payload_reduction, "misses": misses}
    return dataclasses.asdict(report) | derived


def _progress_bar() -> Callable[[int, int], None]:
    due = time.monotonic() + PROGRESS_AFTER_SECONDS

    def draw(done: int, total: int) -> None:
        nonlocal due
        if done == total:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        elif time.monotonic() >= due:
            due = time.monotonic() + 0.1
            print(f"\r[{'#' * (30 * done // total):<30}] {done}/{total}", end="", file=sys.stderr, flush=True)

    return draw


def _serve(options: argparse.Namespace) -> int:
    import_extra("fastmcp", "fastmcp")
    from mcp_tool_router import _proxy
    from mcp_tool_router._client_config import load_servers
    from mcp_tool_router._proxy_learning import LearningSearch
    from mcp_tool_router.transform import RouterSearchTransform

    if options.transport == "http" and not options.key and not _proxy.is_loopback(options.host):
        raise ValueError(
            f"anyone who reaches {options.host} could run your tools; set {KEY_VARIABLE} or pass --key"
        )
    servers = load_servers(Path(options.config), os.environ)
    examples = load_examples(options.examples) if options.examples else {}
    search = {"max_results": options.max_results, "always_visible": options.always_visible}
    search |= _ranking_options(options) | {"examples": examples}
    transform = LearningSearch(options.learn, **search) if options.learn else RouterSearchTransform(**search)

    def follow(tools: Sequence[Any]) -> None:
        _examples_for(tools, examples, options.examples)
        transform.embed_ahead(tools)

    proxy = _proxy.build_proxy(servers, transform, follow)
    if options.transport == "stdio":
        proxy.run(show_banner=False, log_level="WARNING")  # the banner would check for updates
    else:
        _proxy.serve_http(proxy, options.host, options.port, options.key)
    return 0
