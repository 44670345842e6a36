"""One master or node in a folder of its own, and a client for it."""

import json
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.in_process import InProcess
from tests.support.processes import status_and_output, until

FAKES = Path(__file__).parents[1] / "fakes"
KEYS = {"inference": "inference-key-4f1c", "admin": "admin-key-9b2e", "cluster": "cluster-token-77ad"}
MODERN = "2026-07-28"


def bearer(role):
    """For a role in KEYS, or for a key itself."""
    return {"Authorization": f"Bearer {KEYS.get(role, role)}"}


def merged(base, changes):
    return base | {
        key: merged(base[key], value)
        if isinstance(base.get(key), dict) and isinstance(value, dict)
        else value
        for key, value in changes.items()
    }


def write_atomically(file, text):
    temporary = file.with_name(f".{file.name}.tmp")
    temporary.write_text(text)
    temporary.replace(file)


def rpc_request(method, params=None, *, modern=False, id=1):
    """The body and the headers of an MCP request."""
    params, headers = dict(params or {}), {}
    if modern:
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": MODERN,
            "io.modelcontextprotocol/clientCapabilities": {},
            **params.get("_meta", {}),
        }
        headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method}
        if target := params.get("name") or params.get("uri"):
            headers["Mcp-Name"] = target
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}, headers


def chat_body(model, *script, **extra):
    body = {"model": model, "messages": [{"role": "user", "content": "hello"}], **extra}
    return {**body, "script": script} if script else body


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def tokens(lines):
    """The text of each event of a chat stream. An error event gives its error object."""
    for line in lines:
        if line.startswith("data: {"):
            event = json.loads(line[6:])
            if token := event.get("error") or event["choices"][0]["delta"].get("content"):
                yield token


class Router:
    def __init__(self, home, name, settings, env, launch, timings):
        self.name = name
        self.folder = home / name
        self.models = self.folder / "kcpps"
        self.config = self.folder / "config.yaml"
        self.env = env
        self.timings = timings
        self.process = None
        self.launcher = launch
        self._home = home
        self.folder.mkdir()
        programs = {
            "llama": {"binary_path": self.fake("llama")},
            "kobold": {"binary_path": self.fake("kobold")},
        }
        self.settings = merged(programs, settings)
        if self.settings["cluster"]["role"] != "master":
            self.models.mkdir()
        server = self.settings.get("server", {})
        self.url = f"{'https' if 'tls' in server else 'http'}://{server.get('bind', 'localhost')}"
        self.http = self._connect()

    def _connect(self):
        return httpx.Client(base_url=self.url, timeout=60, verify=False, limits=httpx.Limits())

    def reconnect(self):
        self.http.close()
        self.http = self._connect()

    def fake(self, name):
        program = self.folder / f"fake-{name}"
        # Every node asks these two questions, and the shell gives the usual answers sooner than Python.
        behaviour = self._home / f"shared/{self.name}.behaviour.json"
        usual_help = f'[ "$1" = --help ] && [ ! -e "{behaviour}" ] && exec cat "{FAKES}/llama-help.txt"'
        no_gpus = f'[ "$1" = --list-devices ] && [ ! -e "{self._home}/devices.json" ] && exit'
        run = f'exec "{sys.executable}" -S "{FAKES / name}.py" "{self._home}" "$@"'
        program.write_text(f"#!/bin/sh\n{no_gpus}\n{usual_help}\n{run}\n")
        program.chmod(0o755)
        return str(program)

    def write_model(self, name, settings=None):
        """A name that ends in .mcp.json or .model.yaml is that file."""
        self.models.mkdir(exist_ok=True)
        if name.endswith((".mcp.json", ".model.yaml")):
            write_atomically(self.models / name, json.dumps(settings))
            return
        settings = {"model_param": str(self._home / "weights.gguf"), **(settings or {})}
        write_atomically(self.models / f"{name}.kcpps", json.dumps(settings))

    def behave(self, **behaviour):
        write_atomically(self._home / f"shared/{self.name}.behaviour.json", json.dumps(behaviour))

    def write_config(self):
        self.config.write_text(yaml.safe_dump(self.settings))

    def launch(self, **changes):
        self.edit(**changes)
        self._log_start = len(self.log)
        self.process = self.launcher(self.config, self.timings, self.env, self.folder / "log")
        return self

    def start(self, **changes):
        self.launch(**changes)
        until(self._is_up, 60)
        return self

    def _is_up(self):
        assert self.process.poll() is None, self.log
        if self.settings["cluster"]["role"] == "node":
            return "joined the master" in self.log[self._log_start :]
        if isinstance(self.process, InProcess) and not self.process.started.wait(1):
            return False
        with suppress(httpx.TransportError):
            return self.http.get("/ping")

    def send_signal(self, number):
        self.process.send_signal(number)

    def memory(self):
        """Resident megabytes now, and at most since the last call."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        if "VmRSS" not in status:
            raise ProcessLookupError(f"{self.name} has exited")
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return tuple(int(re.search(rf"{key}:\s+(\d+)", status)[1]) / 1024 for key in ("VmRSS", "VmHWM"))

    def cpu_seconds(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def stop(self, number=signal.SIGTERM):
        if self.process is not None and self.process.poll() is None:
            self.send_signal(number)
            self.wait()

    def wait(self):
        until(lambda: self.process.poll() is not None, 60)
        return self.process.poll()

    @property
    def log(self):
        """All that it has logged. The log of a router in another process lags until that has exited."""
        if isinstance(self.process, InProcess):
            self.process.flush_log()
        file = self.folder / "log"
        return file.read_text() if file.exists() else ""

    def logged(self, reply):
        """The fields of the master's JSON log line for this reply."""

        def find():
            lines = map(json.loads, self.log.split("\n")[:-1])
            wanted = reply.headers["x-request-id"]
            return next((line for line in lines if line.get("request_id") == wanted and "node" in line), None)

        return until(find)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name == f"hostler_{name}"
        ]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def post(self, path, body, **options):
        return self.http.post(path, json=body, **{"headers": bearer("inference"), **options})

    def chat(self, model, *script, key="inference", **extra):
        return self.post("/v1/chat/completions", chat_body(model, *script, **extra), headers=bearer(key))

    def stream(self, model, *script, key="inference", **extra):
        body = chat_body(model, *script, stream=True, **extra)
        return self.http.stream("POST", "/v1/chat/completions", json=body, headers=bearer(key))

    def mcp(self, model, method, params=None, *, modern=False, id=1, headers=None, key="admin", **query):
        body, own = rpc_request(method, params, modern=modern, id=id)
        headers = bearer(key) | own | (headers or {})
        return self.post("/router/mcp", body, params={"model": model, **query}, headers=headers)

    def try_call(self, model, tool, arguments=None, **options):
        return self.mcp(model, "tools/call", {"name": tool, "arguments": arguments or {}}, **options)

    def call(self, model, tool, arguments=None, **options):
        return _result(self.try_call(model, tool, arguments, **options))

    def call_json(self, model, tool, arguments=None, **options):
        return json.loads(self.call(model, tool, arguments, **options)["content"][0]["text"])

    def search(self, model, query, **options):
        result = self.call(model, "search_tools", {"query": query}, mode="search", **options)
        return [tool["name"] for tool in result["structuredContent"]["result"]]

    def ask(self, model, method, params=None, **options):
        return _result(self.mcp(model, method, params, **options))

    def tools(self, model, **options):
        return _result(self.mcp(model, "tools/list", **options))["tools"]

    def tool_names(self, model, **options):
        return [tool["name"] for tool in self.tools(model, **options)]

    def admin(self, verb, **body):
        return self.post(f"/router/v1/{verb}", body, headers=bearer("admin"))

    def declare(self, name, **document):
        return self.http.put(f"/router/v1/declarations/{name}", json=document, headers=bearer("admin"))

    def declaration(self, name):
        return self.get(f"/router/v1/declarations/{name}").raise_for_status().json()

    def settled(self, name, seconds=20):
        """The declaration, once nothing more is under way."""
        return until(lambda: (row := self.declaration(name))["state"] in ("ready", "failed") and row, seconds)

    def apply(self, name, **document):
        self.declare(name, **document).raise_for_status()
        return self.settled(name)

    def loaded_on(self, public_id):
        return [row["node_id"] for row in self.rows(public_id=public_id, loaded=True)]

    def command(self, *arguments, **options):
        return status_and_output(*arguments, "--config", self.config, **options)

    def add_key(self, name, allow="inference,tools", **settings):
        return (
            self.admin("keys", name=name, allow=allow.split(","), **settings).raise_for_status().json()["key"]
        )

    def revoke(self, name):
        return self.http.delete(f"/router/v1/keys/{name}", headers=bearer("admin"))

    def listed(self, route, role="admin", **query):
        return self.get(f"/router/v1/{route}", role, **query).raise_for_status().json()["data"]

    def used(self, key):
        """Requests, prompt tokens, completion tokens and tool calls."""
        return tuple(self.listed("usage", by="", key=key)[0].values())

    def record_of(self, reply):
        return until(lambda: self.listed("requests", id=reply.headers["x-request-id"]))[0]

    def edit(self, **changes):
        self.settings = merged(self.settings, changes)
        self.write_config()

    def get(self, path, role="admin", **query):
        return self.http.get(path, params=query, headers=bearer(role))

    def rows(self, **wanted):
        return _matching(self.get("/router/v1/models").json()["data"], wanted)

    def row(self, **wanted):
        return until(lambda: self.rows(**wanted))[0]

    def nodes(self, **wanted):
        return _matching(self.get("/router/v1/nodes").json()["data"], wanted)

    def devices(self):
        """Those of the first node."""
        return until(lambda: self.nodes()[0]["devices"])

    def ids(self):
        """The public ID of each available replica, by node and local ID."""
        return {f"{row['node_id']}/{row['local_id']}": row["public_id"] for row in self.rows(available=True)}


def _result(response):
    assert response.status_code == 200 and "result" in response.json(), response.text
    return response.json()["result"]


def _matching(rows, wanted):
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]
