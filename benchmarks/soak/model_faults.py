"""Faults that belong to one model or one caller, and so may fail no request to another model."""

import errno
import json
import os
import signal
import time
from contextlib import contextmanager, suppress

from benchmarks.soak.cluster import LIMITS, MEANINGS, PRIVATE_WORDS, SHARING, TOOL_MODELS, UNLOADABLE
from tests.support import wire
from tests.support.processes import is_alive, until
from tests.support.router import bearer, chat_body

BACKEND_MODELS = [*MEANINGS, "kobold"]
FLOODS = ["text", "stderr", "no newline", "logs", "changes", "pings", "replies"]
MALFORMED = [
    b"",
    b'{"model": "chat", "messages": [',
    b'{"model": "chat", "messages": "\xff\xfe"}',
    b'{"model": "chat", "messages": ' + b"[" * 100_000,
    b'{"model": ["chat"]}',
    b'{"model": "chat", "status": 500}',  # which the backend answers with 500, and no known cause
    b'{"model": "chat", "messages": [{"content": [{"type": "image_url"}]}]}',
    b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": 7}}',
]


class ModelFaults:
    """Each method returns once the model that it struck serves again on every node."""

    def __init__(self, cluster, traffic, secrets, rng):
        self._cluster = cluster
        self._master = cluster.master
        self._traffic = traffic
        self._secrets = secrets
        self._rng = rng
        self._private_key = cluster.add_key("private")
        self.crashes_that_quoted = 0  # by the child's own output, so that the words were there to leak

    def kinds(self):
        return [
            *(self.freeze_backend, self.freeze_tool_server, self.flood_from_backend, self.flood_from_server),
            *(self.send_crashing_chat, self.send_crashing_call, self.send_malformed, self.stop_reading),
            *(self.ask_for_unloadable, self.half_write_file, self.fill_disk),
        ]

    def freeze_backend(self):
        with self._blame(BACKEND_MODELS) as model:
            node = self._served(lambda: self._master.chat(model))["choices"][0]["message"]["content"]
            starts = self._cluster.fleet.events("start", node=node)
            self._freeze(
                [start["pid"] for start in starts if _local_id(start) == model.removesuffix("-2")][-1]
            )

    def freeze_tool_server(self):
        with self._blame(TOOL_MODELS) as model:
            result = self._served(lambda: self._call(model, "whoami"))["result"]
            self._freeze(json.loads(result["content"][0]["text"])["pid"])

    def flood_from_backend(self):
        with self._blame(BACKEND_MODELS) as model:
            self._master.chat(model, {"print": self._rng.uniform(1, 3)}, "done")

    def flood_from_server(self):
        with self._blame(["tools", *SHARING]) as model:
            self._call(model, "echo", {"flood": self._rng.choice(FLOODS), "seconds": self._rng.uniform(1, 3)})

    def send_crashing_chat(self):
        with self._blame(BACKEND_MODELS) as model:
            for _ in range(self._rng.randint(1, 2)):
                script = {"log": f"error: cannot parse {PRIVATE_WORDS}"}, {"die": True}
                self._master.chat(model, *script, key=self._private_key, stream=self._rng.random() < 0.5)
                self._look_after_crash(model)

    def send_crashing_call(self):
        with self._blame(TOOL_MODELS) as model:
            self._master.try_call(
                model, f"{TOOL_MODELS[model]}crash", {"text": PRIVATE_WORDS}, key=self._private_key
            )
            self._look_after_crash(model)

    def _look_after_crash(self, model):
        """At once, as a restart clears the error."""
        self._secrets.look()
        self.crashes_that_quoted += PRIVATE_WORDS in self._master.get("/router/v1/logs", model=model).text

    def send_malformed(self):
        for body in MALFORMED * 4:
            for path, role in (("/v1/chat/completions", "inference"), ("/router/mcp?model=tools", "admin")):
                self._master.http.post(path, content=body, headers=bearer(role))

    def stop_reading(self):
        with wire.send(
            self._master, chat_body(self._rng.choice(BACKEND_MODELS), {"flood": 200}, stream=True)
        ):
            time.sleep(LIMITS["stall_timeout"] + 3)

    def ask_for_unloadable(self):
        for _ in range(10):
            self._master.chat(UNLOADABLE)
            time.sleep(0.3)

    def half_write_file(self):
        with self._blame(["chat", "kobold", "tools"]) as model:
            node = self._cluster.nodes[self._rng.choice("abc")]
            (node.models / f"{model}.kcpps").write_text('{"model_param": "/mod')
            time.sleep(self._rng.uniform(2, 4))
            node.write_model(model, self._cluster.models[node.name][model])

    def fill_disk(self):
        """A new model has no room for its generated files."""
        node = self._cluster.nodes[self._rng.choice("abc")]
        with _filled(self._cluster.mcp_disk):
            node.write_model("extra", self._cluster.models[node.name]["kobold"])
            (row,) = until(lambda: self._master.rows(local_id="extra"))
            assert row["state"] == "broken" and os.strerror(errno.ENOSPC) in row["error"], row
            time.sleep(self._rng.uniform(2, 5))
            (node.models / "extra.kcpps").unlink()
            # Given room before it sees the deletion, the node would write those files after all.
            until(lambda: not self._master.rows(local_id="extra"))

    @contextmanager
    def _blame(self, models):
        model = self._rng.choice(list(models))
        with self._traffic.blaming(*(SHARING if model in SHARING else [model])):
            yield model
            until(lambda: self._has_recovered(model), 120)

    def _has_recovered(self, model):
        nodes = [key.partition("/")[0] for key, name in self._cluster.first_ids.items() if name == model]
        return (
            self._cluster.has_first_ids()
            and all(self._master.admin("load", model=model, node_id=node).is_success for node in nodes)
            and (model not in TOOL_MODELS or _succeeded(self._call(model, "echo")))
        )

    def _call(self, model, tool, arguments=None):
        return self._master.try_call(model, TOOL_MODELS[model] + tool, arguments)

    def _served(self, send):
        return until(lambda: _succeeded(reply := send()) and reply.json(), 60)

    def _freeze(self, pid):
        """Some wake, and the others are left until Hostler ends them."""
        deadline = time.monotonic() + self._rng.choice([3, 8, 15])
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            until(lambda: not is_alive(pid) or time.monotonic() > deadline, 30)
            os.kill(pid, signal.SIGCONT)


@contextmanager
def _filled(disk):
    filler = disk / "filler"
    try:
        filler.write_bytes(bytes(8 << 20))
    except OSError as error:
        assert error.errno == errno.ENOSPC
    yield
    filler.unlink()


def _succeeded(reply):
    return (
        reply.is_success and "error" not in reply.json() and not reply.json().get("result", {}).get("isError")
    )


def _local_id(start):
    return "kobold" if start["model"].startswith("koboldcpp/") else start["model"]
