"""`hostler demo`: a real master and two nodes in a temporary folder, and a tour of them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console

from hostler_cli import views
from hostler_cli.admin_client import AdminClient
from hostler_cli.demo_team import keep_busy
from hostler_common.config.credentials import PREFIXES, new_key
from hostler_common.errors import StartupError, Unavailable
from hostler_node.sandbox import landlock

MODEL = "demo"
STAND_IN = "parrot"
TOOLSET = "office"
NODES = ("node-1", "node-2")
START_SECONDS = 60
HTTP_PORTS = (8080, 0, 0)  # tried in turn; 0 is any free one
QUESTION = "How much stock is left in the north warehouse?"
SHARED_SETTINGS = {
    # Its servers are our own and touch no file, so they also run on a host that cannot confine them.
    "mcp": {"enabled": True, "host": "node", "sandbox": bool(landlock.version())},
    "limits": {"drain_timeout": 3, "tool_start_timeout": 60},
}

Processes = dict[str, "subprocess.Popen[bytes]"]

console = Console(highlight=False, markup=False, soft_wrap=True)


def run(*, once: bool, weights: Path | None, llama_server: str, port: int | None = None) -> None:
    program = shutil.which(llama_server)
    if weights and not program:
        raise StartupError(f"--model needs {llama_server}; put it on PATH or name it with --llama-server")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32":  # the routers take a closed terminal's signal for a reload, and would stay
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    keys = {role: new_key(role) for role in ("inference", "admin", "cluster")}
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hostler-demo-")))
        _write_models(folder / "models", weights)
        console.print("Starting a master and two nodes...")
        processes: Processes = {}
        processes["master"], bind, route_bind = stack.enter_context(_serving_master(folder, keys, port))
        for name in NODES:
            settings = _node_settings(name, route_bind, keys["cluster"], program)
            processes[name] = stack.enter_context(_serving(folder, name, settings))
        master = AdminClient(bind, keys["admin"])
        _await_start(lambda: _have_nodes_joined(master), processes, folder)
        _tour(master)
        if weights:
            _chat(AdminClient(bind, keys["inference"]))
        keys["visitor"] = master.post("keys", name="visitor", allow=["admin", "inference"])["key"]
        _show_access(master.url, keys)
        if not once:
            console.print(
                f"\nLogs are in {folder}. Add toolsets to its models folder. Ctrl-C stops the cluster."
            )
            keep_busy(master, STAND_IN, TOOLSET, lambda: processes["master"].poll() is None)


def _listener(port: int, *, is_required: bool = False) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        if is_required:
            cause = os.strerror(error.errno or 0)
            raise StartupError(f"--port: cannot listen on {port} ({cause}); choose another") from None
        return socket.create_server(("127.0.0.1", 0))


def _write_models(folder: Path, weights: Path | None) -> None:
    """Writes a toolset, as a desktop client would have it, and two models that use it."""
    servers = {
        name: {"command": sys.executable, "args": ["-m", "hostler_cli.demo_tools", name]}
        for name in ("shop", "desk")
    }
    chat = (
        {"model_param": str(weights.absolute()), "contextsize": 4096, "router_gpus": "auto"}
        if weights
        else {}
    )
    folder.mkdir()
    (folder / f"{TOOLSET}.mcp.json").write_text(json.dumps({"mcpServers": servers}, indent=2))
    (folder / f"{MODEL}.kcpps").write_text(json.dumps({**chat, "router_toolsets": [TOOLSET]}, indent=2))
    stand_in = {
        "engine": "command",
        "command": [sys.executable, "-m", "hostler_cli.demo_engine", "{port}"],
        "memory": "64MB",
        "toolsets": [TOOLSET],
    }
    (folder / f"{STAND_IN}.model.yaml").write_text(yaml.safe_dump(stand_in))


def _master_settings(bind: str, route_bind: str, keys: dict[str, str]) -> dict[str, Any]:
    return {
        "server": {"bind": bind},
        "auth": {"inference_keys": [keys["inference"]], "admin_keys": [keys["admin"]]},
        "cluster": {"role": "master", "bind": route_bind, "token": keys["cluster"]},
    }


def _node_settings(name: str, route_bind: str, token: str, program: str | None) -> dict[str, Any]:
    return {
        "models": {"config_dir": "../models", "from_master": "hub"},
        "backend": {"mode": "llama_sdcpp"},
        "llama": {"binary_path": program and os.path.abspath(program)},
        "cluster": {"role": "node", "node_id": name, "master": route_bind, "token": token},
    }


@contextmanager
def _serving_master(
    folder: Path, keys: dict[str, str], wanted_port: int | None
) -> Iterator[tuple["subprocess.Popen[bytes]", str, str]]:
    """Starts a master, and yields its process with its HTTP and route addresses.

    Another program can take a free port before the master binds it. So only the master's own log says that it
    is up, and nothing is sent to either port until then.
    """
    ports = HTTP_PORTS if wanted_port is None else (wanted_port,) * len(HTTP_PORTS)
    for attempt, port in enumerate(ports, 1):
        with _listener(port, is_required=wanted_port is not None) as http, _listener(0) as route:
            bind, route_bind = (f"127.0.0.1:{held.getsockname()[1]}" for held in (http, route))
        with _serving(folder, "master", _master_settings(bind, route_bind, keys)) as process:
            try:
                _await_start(lambda: "serving http://" in _log(folder, "master"), {"master": process}, folder)
            except StartupError:
                if attempt < len(HTTP_PORTS) and "cannot listen" in _log(folder, "master"):
                    continue
                raise
            yield process, bind, route_bind
            return


@contextmanager
def _serving(folder: Path, name: str, settings: dict[str, Any]) -> Iterator["subprocess.Popen[bytes]"]:
    config = folder / name / "config.yaml"
    config.parent.mkdir(exist_ok=True)
    config.write_text(yaml.safe_dump({**SHARED_SETTINGS, **settings}))
    # The user's own keys and store would replace the demo's.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(PREFIXES)}
    environment["XDG_CONFIG_HOME"] = str(folder / "user-config")  # so that no record of it is left behind
    command = [sys.executable, "-m", "hostler_cli", "serve", "--config", str(config)]
    with (
        (folder / f"{name}.log").open("wb") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def _log(folder: Path, name: str) -> str:
    return (folder / f"{name}.log").read_text(errors="replace")


def _have_nodes_joined(master: AdminClient) -> bool:
    try:
        return len([row for row in master.get("models")["data"] if row["available"]]) == 3 * len(NODES)
    except Unavailable:
        return False


def _await_start(is_ready: Callable[[], bool], processes: Processes, folder: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready():
        stopped = [name for name, process in processes.items() if process.poll() is not None]
        if stopped or time.monotonic() > deadline:
            suspect = stopped[0] if stopped else list(processes)[-1]
            raise StartupError(f"the demo cluster did not start:\n{_log(folder, suspect)[-2000:]}")
        time.sleep(0.1)


def _heading(text: str) -> None:
    console.print(f"\n{text}", style="bold cyan")


def _tour(master: AdminClient) -> None:
    _heading("The cluster")
    views.show_status(master)
    _heading(f"The tools of the model {MODEL}, which come from the toolset {TOOLSET}.mcp.json")
    catalog = master.mcp(MODEL, "tools/list")["tools"]
    console.print(", ".join(tool["name"] for tool in catalog), soft_wrap=False)
    _heading(f'The tools for "{QUESTION}"')
    views.show_tools(master.post("tools/select", model=MODEL, query=QUESTION, order="rank")["tools"], catalog)
    arguments = {"product": "saddle", "warehouse": "north"}
    _heading(f"Calling get_stock with {json.dumps(arguments)}")
    console.print(
        master.mcp(MODEL, "tools/call", name="get_stock", arguments=arguments)["content"][0]["text"]
    )


def _chat(master: AdminClient) -> None:
    prompt = "What does a hostler do?"
    _heading(f'Asking the model "{prompt}"')
    body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": 60}
    reply = master.request("POST", "/v1/chat/completions", json=body)
    console.print(views.plain(" ".join(reply["choices"][0]["message"]["content"].split())))


def _show_access(url: str, keys: dict[str, str]) -> None:
    _heading("Use it")
    console.print(f"Dashboard      {url}/ui\nDashboard key  {keys['visitor']}\nOpenAI API     {url}/v1")
    console.print(f"Inference key  {keys['inference']}\nAdmin key      {keys['admin']}")
    console.print(
        f"The model {STAND_IN} is no language model: it repeats you, or calls the best-ranked tool."
    )
    _heading("An MCP client's config (add &mode=search to list two tools in place of the catalog)")
    server = {
        "type": "http",
        **dict.fromkeys(("url", "httpUrl"), f"{url}/router/mcp?model={MODEL}"),  # Qwen Code needs the second.
        "headers": {"Authorization": f"Bearer {keys['admin']}"},
    }
    console.print(json.dumps({"mcpServers": {"hostler": server}}, indent=2))
