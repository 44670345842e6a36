"""How the cluster looks in a terminal. Every name and message from it stays plain text."""

import json
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import wait
from datetime import datetime
from typing import Any

from rich.cells import cell_len
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.live import Live
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from hostler_cli.admin_client import AdminClient
from hostler_common.errors import RequestError
from hostler_common.logs import escape_controls
from hostler_common.sizes import MB, format_size
from hostler_common.tasks import start_daemon_thread

Row = dict[str, Any]

_UNFOLDED_WIDTH = 10_000
_MAX_FOLDED_ROWS = 500  # Rich takes half a millisecond to lay out each.
_LONGEST_DESCRIPTION = 200
_STYLES = {
    **dict.fromkeys(("up", "ready", "active"), "green"),
    **dict.fromkeys(
        ("downloading", "updating", "loading", "stopping", "drained", "resting", "disabled"), "yellow"
    ),
    **dict.fromkeys(("down", "broken", "failed", "refused", "unresponsive", "revoked", "expired"), "red"),
}


def plain(value: object, style: str = "") -> Text:
    return Text(_text_of(value), style)


def _text_of(value: object) -> str:
    return escape_controls(", ".join(map(str, value)) if isinstance(value, list) else str(value)) or "-"


def _console() -> Console:
    """Returns a console that does not wrap when it writes to a pipe, so that a row is one line."""
    return console if (console := Console()).is_terminal else Console(width=_UNFOLDED_WIDTH)


def _table(columns: str, rows: Sequence[Sequence[object]], on_right: Container[int] = ()) -> RenderableType:
    """Makes a table whose first column is never cut, so that names can be copied."""
    names = columns.split()
    if len(rows) > _MAX_FOLDED_ROWS:
        return _unfolded_table(names, rows, on_right)
    table = Table(box=None, header_style="bold", pad_edge=False)
    for place, name in enumerate(names):
        justify: JustifyMethod = "right" if place in on_right else "left"
        table.add_column(name, overflow="fold", no_wrap=name == names[0], justify=justify)
    for row in rows:
        cells = zip(names, row, strict=True)
        table.add_row(
            *(plain(cell, _STYLES.get(str(cell), "") if name == "STATE" else "") for name, cell in cells)
        )
    return table


def _unfolded_table(names: list[str], rows: Sequence[Sequence[object]], on_right: Container[int]) -> Segments:
    texts = [names, *(list(map(_text_of, row)) for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]

    def line(row: list[str]) -> str:
        gaps = (" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        cells = enumerate(zip(row, gaps, strict=True))
        return "  ".join(gap + text if place in on_right else text + gap for place, (text, gap) in cells)

    return Segments([Segment(line(row).rstrip() + "\n") for row in texts])


def print_table(columns: str, rows: Sequence[Sequence[object]]) -> None:
    """Numbers go to the right. No line is folded, so that an ID or a name can be copied or searched for."""
    numbers = {place for place, cell in enumerate(rows[0] if rows else ()) if isinstance(cell, int)}
    cells = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]
    Console(width=_UNFOLDED_WIDTH).print(_table(columns, cells, numbers))


def when(moment: str | None, form: str = "%Y-%m-%d %H:%M") -> str:
    """Formats a timestamp in the local time zone."""
    return datetime.fromisoformat(moment).astimezone().strftime(form) if moment else ""


def _read_status(master: AdminClient) -> Row:
    nodes, models = master.get("nodes"), master.get("models")
    return {
        "nodes": nodes["data"],
        "models": models["data"],
        "aliases": models["aliases"],
        "store_error": nodes["store_error"],
        "refused": nodes["refused"],
    }


def replicas_of(master: AdminClient, name: str) -> list[Row]:
    """Returns a model's replicas, given its public ID or an alias of it."""
    listing = master.get("models")
    for public_id in (
        name,
        *(each["models"][0] for each in listing["aliases"] if each["name"] == name),
    ):
        if rows := [row for row in listing["data"] if public_id in (row["public_id"], *row["aliases"])]:
            return rows
    return []


def download_text(download: Row | None) -> str:
    if download is None or not download["size"]:
        return "" if download is None else "0%"
    rate = f", {download['bytes_per_second'] / MB:.1f} MB/s" if download["bytes_per_second"] else ""
    return f"{download['bytes'] * 100 // download['size']}% of {format_size(download['size'])}{rate}"


def _complaints(status: Row) -> Iterator[str]:
    if status["store_error"]:
        yield status["store_error"]
    for node in status["refused"]:
        yield f"{node['node_id'] or 'a node'} at {node['address']} is refused: {node['reason']}"
    for node in status["nodes"]:
        yield from (f"{node['node_id']}: {node[key]}" for key in ("error", "ranking_error") if node[key])
        for name, error in node["declaration_errors"].items():
            yield f"{node['node_id']}: the declaration of {name}: {error}"
        for device in node["devices"]:
            if device["error"]:
                yield f"{node['node_id']}: GPU {device['index'] or 0}: {device['error']}"
    for row in status["models"]:
        place = f"{row['public_id'] or row['local_id']} on {row['node_id']}"
        if row["error"] and not (row["declared"] and row["state"] == "downloading"):  # said above
            yield f"{place}: {row['error']}"
        yield from (f"{place}: {server}: {error}" for server, error in row["tool_errors"].items())


def _warnings(status: Row) -> Iterator[str]:
    for row in status["models"]:
        place = f"{row['public_id'] or row['local_id']} on {row['node_id']}"
        if row["spills_to_ram"]:
            yield f"{place}: it is larger than the devices, so it takes them all and spills to RAM"
        elif row["too_large"]:
            yield f"{place}: it is larger than the devices, and is refused"
        if row["download"]:
            yield f"{place}: downloading, {download_text(row['download'])}"
        yield from (f"{place}: {warning}" for warning in row["warnings"])
    for alias in status["aliases"]:
        if not alias["serving"]:
            yield f"the alias {alias['name']} has no model that is up: {', '.join(alias['models'])}"


def _size(size: int | None) -> str:
    return "" if size is None else format_size(size)


def _status_view(status: Row) -> RenderableType:
    fields = ("node_id", "state", "gpus", "loaded", "leases", "queued", "ranking")
    nodes = [[node[field] for field in fields] for node in status["nodes"]]
    models = [
        [
            row["public_id"] or row["local_id"],
            row["node_id"] or "",
            row["status"],
            row["gpus"],
            _size(row["memory"]),
            *(row[field] for field in ("leases", "queued", "capabilities")),
        ]
        for row in status["models"]
    ]
    namesakes = {
        f"{row['public_id']} differs from {other} in {', '.join(fields)}": None
        for row in status["models"]
        for other, fields in row["differs"].items()
        if row["public_id"] > other
    }
    devices = [
        [
            node["node_id"],
            "all" if device["index"] is None else device["index"],
            device["name"],
            *(_size(device[field]) for field in ("total", "used_by_others", "reserved")),
            "" if device["utilization"] is None else f"{device['utilization']}%",
        ]
        for node in status["nodes"]
        for device in node["devices"]
    ]
    aliases = [[alias["name"], alias["models"], alias["serving"] or ""] for alias in status["aliases"]]
    return Group(
        _table("NODE STATE GPUS LOADED RUNNING QUEUED RANKING", nodes),
        "",
        *([Group(_table("NODE GPU NAME MEMORY OTHERS RESERVED BUSY", devices), "")] if devices else []),
        _table("MODEL NODE STATE GPUS NEEDS RUNNING QUEUED SERVES", models),
        *([Group("", _table("ALIAS MODELS SERVING", aliases))] if aliases else []),
        *(plain(warning, "yellow") for warning in _warnings(status)),
        *(plain(note, "dim") for note in namesakes),
        *(plain(complaint, "red") for complaint in _complaints(status)),
    )


def show_status(master: AdminClient, *, as_json: bool = False, watch: bool = False) -> None:
    if as_json:
        print(json.dumps(_read_status(master), indent=None if watch else 2), flush=True)
        while watch:
            time.sleep(1)
            print(json.dumps(_read_status(master)), flush=True)
    elif watch:
        _watch(master)
    else:
        _console().print(_status_view(_read_status(master)))


def _watch(master: AdminClient) -> None:
    with Live(_status_view(_read_status(master)), auto_refresh=False) as live:
        while True:
            time.sleep(1)
            try:
                live.update(_status_view(_read_status(master)), refresh=True)
            except RequestError as error:  # the master may be restarting
                live.update(plain(error, "red"), refresh=True)


def show_tools(chosen: list[Row], catalog: list[Row]) -> None:
    console = _console()
    beside_names = console.width - max((len(tool["name"]) for tool in chosen), default=0) - 2
    room = max(20, min(beside_names, _LONGEST_DESCRIPTION))
    rows = []
    for tool in chosen:
        description = Text(" ".join(tool.get("description", "").split()))
        description.truncate(room, overflow="ellipsis")
        rows.append([tool["name"], description.plain])
    console.print(_table("TOOL DESCRIPTION", rows))
    sent, whole = (len(json.dumps(tools)) // 4 for tools in (chosen, catalog))
    console.print(plain(f"{len(chosen)} of {len(catalog)} tools, about {sent:,} of {whole:,} tokens", "dim"))


def warn_of_tool_errors(master: AdminClient, model: str) -> None:
    """Prints the errors of servers that are broken or still starting, which a tool listing leaves out."""
    try:
        rows = [row for row in master.get("models")["data"] if row["tool_home"]]
    except RequestError:  # the key may lack the right to monitor
        return
    homes = [row for row in rows if model in (row["public_id"], *row["aliases"])]
    places = {(name, row["node_id"]) for row in homes for name in (row["local_id"], *row["toolsets"])}
    for row in (row for row in rows if (row["local_id"], row["node_id"]) in places):
        for server, error in row["tool_errors"].items():
            print(escape_controls(f"warning: {row['public_id']}: {server}: {error}"), file=sys.stderr)


def with_load_progress(master: AdminClient, model: str, load: Callable[[], Any]) -> Any:
    """Backends report no percentage, so this shows the phase and the time."""
    outcome = start_daemon_thread(load)  # so that Ctrl-C returns at once
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    if not (console := Console(stderr=True)).is_terminal:
        return outcome.result()
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task(escape_controls(f"asking for {model}"))
        while not wait([outcome], timeout=0.3).done:
            rows = [
                row for row in master.get("models")["data"] if row["public_id"] == model and row["leases"]
            ]
            for row in rows:
                phase = (
                    f"loading {row['size'] / 1e9:.1f} GB" if row["state"] == "loading" else "waiting for room"
                )
                progress.update(task, description=escape_controls(f"{model}: {phase} on {row['node_id']}"))
    return outcome.result()
