"""Imported once by the fork server, so that the routers forked from it need not each do this work."""

import gc
from importlib import import_module

import typer.main

from hostler_cli.main import app

# What a router imports only as it runs.
MODULES = [
    *("hostler_cli.serve", "hostler_cli.local_node", "hostler_cli.reload_mailbox"),
    *("hostler_common.config_file", "hostler_master.api.app", "hostler_master.http.port"),
    *("hostler_node.uplink.masters", "hostler_node.tools.client.connection"),
    *("encodings.idna", "pydantic.v1", "sqlalchemy.dialects.sqlite", "sqlite3", "uvloop"),
]

for name in MODULES:
    import_module(name)
typer.main.get_command(app)  # fills the caches of type hints and patterns
gc.freeze()  # or a router's first collection would touch, and so copy, every page of the shared heap
