"""How keys look in a terminal."""

from textwrap import indent
from urllib.parse import urlsplit

from hostler_cli.admin_client import AdminClient
from hostler_cli.invitation import url_for_others
from hostler_cli.options import say
from hostler_cli.views import Row, print_table, when
from hostler_common.config.values import Address

_LIMITS = {
    "requests_per_minute": "{:,}/min",
    "tokens_per_day": "{:,} tokens/day",
    "concurrency": "{:,} at once",
}


def client_url(master: AdminClient) -> str:
    config = master.config
    return (config and (config.server.public_url or url_for_others(config))) or master.url


def show_issued(key: Row, master: AdminClient) -> None:
    secret, url = key["key"], client_url(master)
    expiry = f" It expires on {when(key['expires_at'])}." if key["expires_at"] else ""
    print(f"The key of {key['name']} is shown only this once.{expiry}\n\n  {secret}")
    for step in key["trust"] + key["settings"]:
        print(f"\n{step['title']}:\n")
        # A certificate's lines must begin at the margin.
        print(step["text"] if "BEGIN" in step["text"] else indent(step["text"], "  "))
    notes = list(key["notes"])
    if Address(host := urlsplit(url).hostname or "", 0).is_loopback:
        notes.append(f"on another machine, replace {host} with the master's name")
    elif url != master.url and not (master.config and master.config.server.public_url):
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
            + ([] if key["priority"] == "normal" else [f"{key['priority']} priority"]),
            when(key["expires_at"]) or "never",
            when(key["last_used_at"]) or "never",
        ]
        for key in keys
    ]
    print_table("NAME STATE ALLOW MODELS TOOLS LIMITS EXPIRES LAST_USED", rows)
    for key in keys:
        if key["overlap_ends_at"]:
            say(f"an earlier key of {key['name']} works until {when(key['overlap_ends_at'])}")
