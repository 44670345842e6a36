"""How keys look in a terminal."""

import json
import shlex
from contextlib import suppress
from textwrap import indent
from urllib.parse import urlencode, urlsplit

from hostler_cli.admin_client import AdminClient
from hostler_cli.invitation import url_for_others
from hostler_cli.options import say
from hostler_cli.views import Row, print_table, when
from hostler_common.config.settings import Address
from hostler_common.errors import Refusal
from hostler_common.patterns import matches

_LIMITS = {
    "requests_per_minute": "{:,}/min",
    "tokens_per_day": "{:,} tokens/day",
    "concurrency": "{:,} at once",
}


def show_issued(key: Row, master: AdminClient) -> None:
    secret, rights = key["key"], set(key["allow"])
    url = (master.config and url_for_others(master.config)) or master.url
    expiry = f" It expires on {when(key['expires_at'])}." if key["expires_at"] else ""
    print(f"The key of {key['name']} is shown only this once.{expiry}\n\n  {secret}")
    for step in key["trust"]:
        print(f"\n{step['title']}:\n")
        # A certificate's lines must begin at the margin.
        print(step["text"] if "BEGIN" in step["text"] else indent(step["text"], "  "))
    if "inference" in rights:
        _show_variables("For OpenAI clients", OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY=secret)
        _show_variables("For Anthropic clients", ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY=secret)
        _show_variables("For Ollama's Python client", OLLAMA_HOST=url, OLLAMA_API_KEY=secret)
    if rights & {"tools", "admin"}:
        query = urlencode({"model": _a_model_with_tools(key, master)})
        headers = {"Authorization": f"Bearer {secret}"}
        server = {"type": "http", "url": f"{url}/router/mcp?{query}", "headers": headers}
        print(f"\nFor MCP clients:\n\n  {json.dumps({'mcpServers': {'hostler': server}})}")
    if rights & {"monitor", "admin"}:
        _show_variables("For the hostler command", HOSTLER_URL=url, HOSTLER_ADMIN_TOKEN=secret)
    notes = list(key["notes"])
    if Address(host := urlsplit(url).hostname or "", 0).is_loopback:
        notes.append(f"on another machine, replace {host} with the master's name")
    elif url != master.url:
        notes.append(f"{host} is this host's address; replace it if clients reach the master by another")
    print(end="\n" if notes else "")
    for note in notes:
        say(f"note: {note}")


def show_keys(keys: list[Row]) -> None:
    rows = [
        [
            key["name"],
            "in YAML" if key["built_in"] else key["state"],
            key["allow"],
            key["models"] or "*",
            key["tools"] or ("*" if {"tools", "admin"} & set(key["allow"]) else ""),
            [form.format(key[limit]) for limit, form in _LIMITS.items() if key[limit]]
            + [f"{key['priority']} priority"] * (key["priority"] != "normal"),
            when(key["expires_at"]) or "never",
            when(key["last_used_at"]) or "never",
        ]
        for key in keys
    ]
    print_table("NAME STATE ALLOW MODELS TOOLS LIMITS EXPIRES LAST_USED", rows)
    for key in keys:
        if key["overlap_ends_at"]:
            say(f"an earlier key of {key['name']} works until {when(key['overlap_ends_at'])}")


def _show_variables(title: str, **variables: str) -> None:
    print(f"\n{title}:\n")
    for name, value in variables.items():
        print(f"  export {name}={shlex.quote(value)}")


def _a_model_with_tools(key: Row, master: AdminClient) -> str:
    """A toolset if there is one, since `init` turns MCP on for every model, whether or not it has servers."""
    with suppress(Refusal):  # the key has been made, and must be shown whatever else fails
        patterns = tuple(key["models"] or ())
        rows = [
            row
            for row in master.get("models")["data"]
            if row["mcp_enabled"] and row["available"] and matches(patterns, row["public_id"])
        ]
        if rows:
            return str(min(rows, key=lambda row: bool(row["model_hash"]))["public_id"])
    return "MODEL"
