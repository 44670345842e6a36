"""Masters, nodes and fake backends in one folder, with a record of what the fakes saw."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from hostler_common.config.timings import Timings
from hostler_node.system.child import kill_all
from tests.support.in_process import InProcess
from tests.support.processes import Forked, free_port, is_alive, until
from tests.support.router import FAKES, KEYS, Router, merged, write_atomically

# The three programs that can run a model's MCP servers, and what each puts before a tool's name.
TOOL_HOSTS = {
    "llama": ({}, "S_"),
    "kobold": ({"backend_mode": "kobold"}, ""),
    "node": ({"router_mcp_host": "node"}, ""),
}

# Only pollers are shortened for every test. A test that waits out a deadline calls `Fleet.shorten`.
# Large files are not hashed unless a test asks for that, as many are holes of some gigabytes.
QUICK = Timings(folder_scan=0.2, external_probe=0.2, heartbeat=0.5, file_settle=3600)


def tool(name, description=None, **fields):
    return {"name": name, "description": description or name, "inputSchema": {"type": "object"}, **fields}


def toolset(*servers):
    """A client's config file, for `models`."""
    return {"mcpServers": {server["name"]: server["definition"] for server in servers}}


class Fleet:
    """Its routers run in this process, unless `launch` says otherwise, or they need a process's own state."""

    def __init__(self, home, launch=InProcess, timings=QUICK):
        self.timings = timings
        self.home = home
        self.routers = []
        self._launch = launch
        self._helpers = []
        self._pool = ThreadPoolExecutor(64)
        self.later = self._pool.submit
        (home / "gates").mkdir()
        (home / "shared").mkdir()
        (home / "events.jsonl").touch()
        self.weights("weights")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for router in reversed(self.routers):
            if router.launcher is not InProcess and router.process and router.process.poll() is None:
                router.send_signal(signal.SIGCONT)
            router.stop()
            router.http.close()
        for helper in (helper for helper in self._helpers if helper.poll() is None):
            with suppress(psutil.Error):
                kill_all(psutil.Process(helper.pid).children(recursive=True))
            helper.kill()
            helper.wait()
        self._pool.shutdown(cancel_futures=True)
        for router in self.routers:
            assert "Traceback" not in router.log, router.log

    def router(self, name, role, models=None, env=None, launch=None, **changes):
        settings = {
            "backend": {"mode": "llama_sdcpp"},
            "mcp": {"enabled": True},
            "limits": {"drain_timeout": 20},
            "cluster": {"role": role, "node_id": name, "token": KEYS["cluster"]},
        }
        if role == "node":
            masters = [other.settings["cluster"].get("bind") for other in self.routers]
            settings["cluster"]["master"] = list(filter(None, masters))
        else:
            settings["server"] = {"bind": f"127.0.0.1:{free_port()}"}
            settings["auth"] = {"inference_keys": [KEYS["inference"]], "admin_keys": [KEYS["admin"]]}
        if role == "master":
            settings["cluster"]["bind"] = f"127.0.0.1:{free_port()}"
        launch = launch or self._launch
        if launch is InProcess and (env or "level" in changes.get("logging", ())):
            launch = Forked
        # Each router stands for a host of its own, and so knows nothing of the others' files.
        env = {"XDG_CONFIG_HOME": str(self.home / "xdg-config" / name), **(env or {})}
        router = Router(self.home, name, merged(settings, changes), env, launch, self.timings)
        for model, model_settings in (models or {}).items():
            router.write_model(model, model_settings)
        self.routers.append(router)
        return router

    def shorten(self, **timings):
        """For the routers that are made from now on."""
        self.timings = replace(self.timings, **timings)

    def master(self, name="master", **changes):
        return self.router(name, "master", **changes).start()

    def standalone(self, models=None, **changes):
        return self.router("solo", "standalone", models, **changes).start()

    def node(self, name, models=None, **changes):
        node = self.router(name, "node", models, **changes).start()
        for master in self.routers:
            if master.settings["cluster"]["role"] == "master" and master.process.poll() is None:
                until(lambda master=master: master.nodes(node_id=name, state="up"))
        return node

    def cluster(self, models, **changes):
        """A master and one node, with the same settings."""
        return self.master(**changes), self.node("a", models, **changes)

    def weights(self, name):
        file = self.home / f"{name}.gguf"
        file.write_bytes(f"GGUF {name}".encode())
        return str(file)

    def write_tools(self, name, tools):
        write_atomically(self.home / f"shared/{name}.tools.json", json.dumps(tools))
        return str(self.home / f"shared/{name}.tools.json")

    def server(self, name="S", *, tools=None, mode=None, offers=None, **definition):
        arguments = ["-S", str(FAKES / "mcp_server.py"), str(self.home), *(["--mode", mode] if mode else [])]
        arguments += [] if tools is None else ["--tools", self.write_tools(name, tools)]
        arguments += [] if offers is None else ["--offers", self.write_tools(f"{name}-offers", offers)]
        return {"name": name, "definition": {"command": sys.executable, "args": arguments, **definition}}

    def notes_server(self, **definition):
        """It keeps its notes in a file, of which each node has its own."""
        return self.server("notes", tools=[tool("save_note"), tool("read_notes")], **definition)

    def npx_server(self, name, package, **options):
        """A fake server whose one tool has its name, behind a fake `npx`."""
        if not (npx := self.home / "npx").exists():
            npx.symlink_to(FAKES / "npx.py")
        server = self.server(name, tools=[tool(name)], **options)
        server["definition"]["args"][1:2] = [str(npx), "-y", package]
        return server

    def http_server(self, name="H", *, tools=None, mode=None, offers=None, **definition):
        port, stdio = free_port(), self.server(name, tools=tools, mode=mode, offers=offers)["definition"]
        self.helper([stdio["command"], *stdio["args"], "--http", str(port)])
        self.wait_for("listening", port=port)
        return {"name": name, "definition": {"url": f"http://127.0.0.1:{port}/mcp", **definition}}

    def server_command(self, *arguments):
        """For the fake OpenAI-compatible server."""
        return [sys.executable, "-S", str(FAKES / "server.py"), str(self.home), *map(str, arguments)]

    def chat_only(self, *arguments, **settings):
        """The document of a model on the fake server that only chats."""
        program = [sys.executable, "-S", str(FAKES / "chat_only.py"), str(self.home)]
        command = [*program, "--port", "{port}", *map(str, arguments)]
        return {"engine": "command", "command": command, "health": "/health", "gpus": 0, **settings}

    def ranking_model(self, *arguments, **settings):
        """The document of a model on the fake server that writes examples and embeds."""
        program = [sys.executable, "-S", str(FAKES / "ranking_model.py"), str(self.home)]
        command = [*program, "--port", "{port}", *map(str, arguments)]
        return {"engine": "command", "command": command, "health": "/health", "gpus": 0, **settings}

    def chats(self):
        """The body of each request that such a server has been sent."""
        return [
            json.loads(Path(each["file"]).read_bytes()) for each in self.events("request") if "file" in each
        ]

    def helper(self, command, **options):
        """A process that ends with the fleet."""
        self._helpers.append(subprocess.Popen(command, **options))
        return self._helpers[-1]

    def with_tools(self, *servers, host="node", **settings):
        """The settings of a model that has these MCP servers, or else the usual fake one."""
        return {
            "mcp_enabled": True,
            "mcp_servers": servers or [self.server()],
            **TOOL_HOSTS[host][0],
            **settings,
        }

    def replicas(self, names, models, load, **changes):
        """A master and a node for each name, each of which has loaded the model `load`."""
        master = self.master(**changes)
        nodes = [self.node(name, models, **changes) for name in names]
        for name in names:
            master.admin("load", model=load, node_id=name).raise_for_status()
        return master, nodes

    def open(self, gate):
        (self.home / "gates" / gate).touch()

    def events(self, kind, **wanted):
        lines = (self.home / "events.jsonl").read_text().split("\n")[:-1]
        events = map(json.loads, lines)
        return [e for e in events if e["event"] == kind and all(e.get(k) == v for k, v in wanted.items())]

    def wait_for(self, kind, count=1, seconds=20, **wanted):
        return until(lambda: self.events(kind, **wanted)[count - 1 :], seconds)[0]

    def loads(self):
        return [event["model"] for event in self.events("start")]

    def survivors(self):
        pids = [event["pid"] for event in self.events("start") + self.events("server")]
        return [pid for pid in pids + [event["child"] for event in self.events("child")] if is_alive(pid)]
