"""How declarations look in a terminal, and the progress of one that has just been applied."""

import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from hostler_cli.admin_client import AdminClient
from hostler_cli.options import say
from hostler_cli.views import Row, download_text, plain, print_table, with_load_progress
from hostler_common.errors import RequestError, Unavailable
from hostler_common.logs import escape_controls
from hostler_common.sizes import MB, format_size

POLL_SECONDS = 0.25
MASTER_AWAY_SECONDS = 30

_STATES = {
    "waiting": "has not answered yet",
    "staged": "downloaded",
    "updating": "loading the new version",
    "stopped": "has it, not loaded",
    "leaving": "serves until another node does",
}


def show_summary(row: Row) -> None:
    """Names the files that were chosen, so that a wrong choice shows before it has been downloaded."""
    files = f"{len(row['files'])} file{'s' if len(row['files']) > 1 else ''}, {format_size(row['size'])}"
    pinned = f": {files}, at commit {row['commit'][:12]}" if row["commit"] else ""
    say(f"declared {row['name']}, version {row['version']}{pinned}")
    for file in row["files"]:
        say(f"  {file['path']}" + (f" ({format_size(file['size'])})" if file["size"] >= MB else ""))


def show_declarations(rows: list[Row]) -> None:
    if not rows:
        say("nothing is declared; try `hostler model apply hf:ORG/REPO:QUANT`")
        return
    print_table(
        "NAME ID STATE LOADED REPLICAS VERSION WEIGHTS",
        [
            [
                *(row["name"], row["public_id"] or "", row["state"], row["loaded"], row["replicas"]),
                *(row["version"], row["document"].get("weights") or row["document"].get("engine", "")),
            ]
            for row in rows
        ],
    )
    if replicas := [(row, node) for row in rows for node in row["nodes"]]:
        print()
        print_table(
            "NAME NODE STATE KEPT VERSION DOWNLOAD",
            [
                [
                    *(row["name"], node["node_id"], node["state"], "yes" if node["kept"] else ""),
                    *(node["version"] or "", download_text(node["download"])),
                ]
                for row, node in replicas
            ],
        )
    for row in rows:
        for complaint in [f"{row['name']}: {row['error']}"] if row["error"] else _complaints(row):
            Console(soft_wrap=True).print(plain(complaint, "red"))


def follow(master: AdminClient, row: Row) -> None:
    """Returns once the model has answered. Raises a RequestError with the reason if it will not."""
    with _Bars() as bars:
        bars.show(row)
        while row["state"] not in ("ready", "failed"):
            time.sleep(POLL_SECONDS)
            bars.show(row := _read_again(master, row["name"]))
    name, public_id = row["name"], row["public_id"]
    if row["error"]:
        raise RequestError(
            f"{name}: {row['error']}\nThe declaration stays until you apply another, or remove it."
        )
    for complaint in _complaints(row):
        say(f"warning: {complaint}", err=True)
    done = with_load_progress(master, public_id, lambda: master.post("load", model=public_id))
    loaded = sorted(
        {done["node_id"], *(node["node_id"] for node in row["nodes"] if node["state"] == "ready")}
    )
    if len(loaded) < row["replicas"]:
        say(
            f"warning: only {len(loaded)} of {row['replicas']} replicas are loaded; more follow as nodes can",
            err=True,
        )
    if public_id != name:
        say(f"warning: another model has the ID {name}, so clients must ask for {public_id}", err=True)
    say(f"{public_id} is ready on {', '.join(loaded)}")


def _complaints(row: Row) -> Iterator[str]:
    return (f"{row['name']} on {node['node_id']}: {node['error']}" for node in row["nodes"] if node["error"])


def _read_again(master: AdminClient, name: str) -> Row:
    """Reads a declaration's state, and waits if the master restarts during the rollout."""
    deadline = time.monotonic() + MASTER_AWAY_SECONDS
    while True:
        try:
            row: Row = master.get(f"declarations/{name}")
            return row
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


class _Bars:
    """A bar for each node. Without a terminal, a line for each new state and each tenth of a download."""

    def __init__(self) -> None:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=30),
            TextColumn("{task.fields[text]}", markup=False, table_column=Column(overflow="ellipsis")),
        )
        self._console = Console(stderr=True)
        self._progress = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._tasks: dict[str, TaskID] = {}
        self._said: dict[str, tuple[str, int]] = {}

    def __enter__(self) -> "_Bars":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def show(self, row: Row) -> None:
        for node_id in self._tasks.keys() - {node["node_id"] for node in row["nodes"]}:
            self._progress.remove_task(self._tasks.pop(node_id))
        for node in row["nodes"]:
            node_id, state, download = node["node_id"], node["state"], node["download"]
            text, share = _STATES.get(state, state), float(bool(node["version"]) or state == "staged")
            if download and state == "downloading":
                text, share = (
                    f"downloading {download_text(download)}",
                    download["bytes"] / (download["size"] or 1),
                )
            if node_id not in self._tasks:
                self._tasks[node_id] = self._progress.add_task(escape_controls(node_id), total=1, text="")
            self._progress.update(self._tasks[node_id], completed=share, text=escape_controls(text))
            if not self._console.is_terminal and self._said.get(node_id) != (state, int(share * 10)):
                self._said[node_id] = state, int(share * 10)
                say(f"{node_id}: {text}", err=True)
