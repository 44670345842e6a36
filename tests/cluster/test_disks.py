"""Disks that fill up, lose files or refuse writes for a while."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from functools import partial

import psutil
import pytest

from tests.support.processes import spawned, until
from tests.support.router import content


def limit_file_size(router, size):
    """Writes past this size then fail, as they do on a full disk."""
    psutil.Process(router.process.pid).rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))


def test_adding_a_model_writes_only_its_own_files(fleet):
    def files():
        return {file: file.stat().st_ino for file in router.folder.rglob("servers.json")}

    router = fleet.standalone({name: fleet.with_tools(host="llama") for name in "AB"})
    before = files()
    router.write_model("C", fleet.with_tools())
    router.row(public_id="C")
    router.call("A", "S_echo")
    router.stop()
    router.start()
    assert len(files()) == 3 and before.items() <= files().items()


@pytest.mark.processes
def test_a_full_disk_breaks_only_the_model_that_needs_a_new_file(fleet):
    model = fleet.with_tools(host="llama", router_gpus=0)
    master, node = fleet.cluster({"loaded": model, "cold": model})
    pid = master.call_json("loaded", "S_whoami")["pid"]
    limit_file_size(node, 0)
    node.write_model("new", model)
    node.write_model("loaded", fleet.with_tools(fleet.server("Renamed"), host="llama", router_gpus=0))
    assert "cannot write" in master.row(local_id="new", state="broken")["error"]
    assert "last good settings" in until(lambda: master.row(public_id="loaded")["error"])
    assert master.call_json("loaded", "S_whoami")["pid"] == pid
    assert master.row(public_id="cold", available=True)["error"] is None
    limit_file_size(node, psutil.RLIM_INFINITY)
    master.row(public_id="new", available=True)
    until(lambda: master.try_call("loaded", "Renamed_echo").json().get("result"))


@pytest.mark.parametrize("fault", ["weights", "half-written"])
@pytest.mark.parametrize("host", ["llama", "node"])
def test_what_is_loaded_serves_on_while_its_files_are_broken(fleet, host, fault):
    model, whoami = fleet.with_tools(host=host), "S_whoami" if host == "llama" else "whoami"
    router = fleet.standalone({"M": model})
    router.call("M", whoami)
    if fault == "weights":
        os.rename(fleet.home / "weights.gguf", fleet.home / "away.gguf")
    else:
        (router.models / "M.kcpps").write_text('{"model_param": "/mod')
    assert ("cannot read" if fault == "weights" else "not valid JSON") in until(
        lambda: router.rows()[0]["error"]
    )
    assert router.call_json("M", whoami)["calls"] == 2 and (router.folder / "mcp/M/servers.json").exists()
    assert host == "node" or content(router.chat("M")) == "solo"
    fleet.weights("weights")
    router.write_model("M", model)
    router.row(error=None)
    assert router.call_json("M", whoami)["calls"] == 3 and len(fleet.loads()) == (host == "llama")


def test_a_broken_file_shows_as_broken_once_its_model_is_unloaded(fleet):
    router = fleet.standalone({"M": {}})
    content(router.chat("M"))
    (router.models / "M.kcpps").write_text("{")
    until(lambda: router.rows()[0]["error"])
    router.admin("unload", model="M")
    router.row(state="broken")


@pytest.mark.processes
def test_logging_goes_on_after_a_failed_write(fleet):
    master = fleet.master()
    until(lambda: "serving" in master.log)
    size = len(master.log)
    limit_file_size(master, size + 10)
    master.chat("unlogged")
    until(lambda: len(master.log) > size)
    limit_file_size(master, psutil.RLIM_INFINITY)
    request_id = master.chat("logged").headers["x-request-id"]
    until(lambda: request_id in master.log and "log lines could not be written" in master.log)


@pytest.mark.processes
@pytest.mark.parametrize("fault", ["deleted", "emptied", "full"])
def test_the_store_recovers_with_all_that_the_master_knew(fleet, fault):
    master, _ = fleet.cluster({"M": {}, "off": {}})
    fleet.node("0", {"M": {"contextsize": 2}})
    master.admin("disable", model="off")
    store = master.folder / "router-store"
    if fault == "deleted":
        shutil.rmtree(store)
        until((store / "hostler.db").exists)  # though nothing has changed
    elif fault == "emptied":
        (store / "hostler.db").write_bytes(b"")
    else:
        limit_file_size(master, 0)
        assert master.admin("drain", node_id="0").status_code == 503
        limit_file_size(master, psutil.RLIM_INFINITY)
    until(lambda: master.admin("drain", node_id="0").is_success)
    master.stop(signal.SIGKILL)
    master.start()
    master.row(node_id="0", public_id="M-2", available=False)
    master.row(public_id="off", disabled=True)


@pytest.mark.processes
def test_the_store_recovers_when_a_read_only_disk_turns_writable(fleet):
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("this needs user namespaces")
    master, node = fleet.cluster({"M": {}})
    master.stop()
    store = master.folder / "router-store"
    read_only = f'mount --bind -o ro {store} {store} && exec "$@"'
    master.launcher = partial(spawned, prefix=["unshare", "-Urm", "sh", "-c", read_only, "sh"])
    master.start()
    node.write_model("new")
    until(lambda: "readonly" in (master.get("/router/v1/nodes").json()["store_error"] or ""))
    assert content(master.chat("M")) == "a"
    inside = ["nsenter", "--target", str(master.process.pid), "--user", "--mount", "--preserve-credentials"]
    subprocess.run([*inside, "mount", "-o", "remount,bind,rw", store], check=True)
    until(lambda: master.chat("new").is_success)


def test_while_the_store_hangs_a_new_or_edited_model_names_it_as_the_cause(fleet):
    router = fleet.standalone({"edited": {}, "same": {}})
    content(router.chat("edited"))
    with closing(sqlite3.connect(router.folder / "router-store/hostler.db")) as other_program:
        other_program.execute("BEGIN EXCLUSIVE")
        router.write_model("edited", {"quantkv": "q8_0"})
        router.write_model("new")
        until(lambda: router.rows(local_id="new"))
        edited, new, unknown = [fleet.later(router.chat, name) for name in ("edited", "new", "unknown")]
        for reply, change in ((edited.result(), "edited has changed"), (new.result(), "new is new")):
            assert (
                reply.status_code == 503 and "when the store is back" in reply.text and change in reply.text
            )
        assert unknown.result().status_code == 404
        assert content(router.chat("same"))
    until(lambda: router.chat("edited").is_success and router.chat("new").is_success)
