"""The fork server imports this last, so that the routers forked from it need not each do this work."""

import gc

import typer.main

from hostler_cli.main import app

typer.main.get_command(app)  # fills the caches of type hints and patterns
gc.freeze()  # or a router's first collection would touch, and so copy, every page of the shared heap
