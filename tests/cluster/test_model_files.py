"""`.kcpps` files that change under a running router, and the files that it generates from them."""

import json
import os
import stat

from hostler_node.sandbox.hosted_server import confined_command
from tests.cluster.test_memory import flag
from tests.support.fleet import tool
from tests.support.processes import until
from tests.support.router import content, tokens


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_added_edited_and_removed_files_take_effect_and_cut_no_request(fleet):
    master, node = fleet.cluster({"M": {}})
    with master.stream("M", "one", {"gate": "end"}, "two") as reply:
        node.write_model("M", {"contextsize": 77})
        node.write_model("New")
        master.row(public_id="New")
        after_edit = fleet.later(master.chat, "M")
        master.row(public_id="M", queued=1)
        fleet.open("end")
        assert list(tokens(reply.iter_lines())) == ["one", "two"]
    assert content(after_edit.result()) == "a" and "77" in fleet.wait_for("start", 2)["argv"]
    (node.models / "M.kcpps").unlink()
    until(lambda: master.chat("M").status_code == 404)
    until(lambda: not fleet.survivors())


def test_a_half_written_file_affects_only_itself_and_shows_its_error(fleet):
    master, node = fleet.cluster({"M": {}, "Other": {}})
    (node.models / "M.kcpps").write_text('{"model_param": "/mod')
    assert "M.kcpps: line 1" in master.row(public_id="M", state="broken")["error"]
    assert content(master.chat("Other")) == "a" and "not valid JSON" in master.chat("M").text
    node.write_model("M")
    assert content(master.chat("M")) == "a"


def test_a_file_that_was_just_saved_can_be_loaded_before_the_next_scan(fleet):
    fleet.shorten(folder_scan=3600)
    master, node = fleet.cluster({})
    node.write_model("M")
    assert [master.admin("load", model=name).status_code for name in ("M", "typo")] == [200, 404]


def test_servers_json_is_private_keeps_its_case_and_has_the_backends_shape(fleet):
    definition = {"command": "/bin/true", "args": [], "env": {"A": "b"}, "unknown": 1}
    model = fleet.with_tools({"name": "CaseSensitive", "definition": definition}, host="kobold")
    router = fleet.standalone({"MyModel": model}, mcp={"directory": "./runtime/mcp"})
    servers, overlay = (
        router.folder / "runtime/mcp/MyModel/servers.json",
        router.models / ".router-mcp/MyModel.kcpps",
    )
    command, *args = confined_command("CaseSensitive", ["/bin/true"])
    confined = definition | {"command": command, "args": args}
    assert json.loads(servers.read_text()) == {"mcpServers": {"CaseSensitive": confined}}
    assert json.loads(overlay.read_text()) == {"mcpfile": str(servers)}
    assert [mode(path) for path in (servers, overlay, servers.parent, overlay.parent)] == [
        0o600,
        0o600,
        0o700,
        0o700,
    ]
    assert "mcpfile" not in (router.models / "MyModel.kcpps").read_text()


def test_llama_gets_the_absolute_path_of_a_file_reconciled_before_each_load(fleet):
    router = fleet.standalone({"M": fleet.with_tools(host="llama")}, limits={"tool_timeout": 100})
    servers = router.folder / "mcp/M/servers.json"
    servers.write_text("tampered")
    servers.chmod(0o644)
    assert "S_echo" in router.tool_names("M")
    assert flag(fleet.wait_for("start"), "--mcp-servers-config") == str(servers) and mode(servers) == 0o600
    assert json.loads(servers.read_text())["mcpServers"]["S"]["timeout_ms"] == 101_000


def test_a_backend_switch_removes_the_overlay_and_changes_the_tools(fleet):
    server = fleet.server(tools=[tool("echo")])
    router = fleet.standalone({"M": fleet.with_tools(server, host="kobold")})
    assert router.tool_names("M") == ["echo"]
    router.write_model("M", fleet.with_tools(server, host="llama"))
    router.row(public_id="M", backend_mode="llama_sdcpp")
    assert router.tool_names("M") == ["S_echo"] and not (router.models / ".router-mcp/M.kcpps").exists()


def test_turning_a_models_mcp_off_removes_only_what_we_generated(fleet):
    model = fleet.with_tools(host="kobold")
    router = fleet.standalone({"A": model, "B": model})
    foreign = [router.folder / "mcp/B/notes.txt", router.folder / "mcp/unrelated/servers.json"]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    router.write_model("A", {**model, "mcp_enabled": False})
    router.write_model("B", {key: value for key, value in model.items() if key != "mcp_enabled"})
    until(lambda: len(router.rows(mcp_enabled=False)) == 2)
    assert sorted(path for path in (router.folder / "mcp").rglob("*") if path.is_file()) == foreign
    assert not (router.folder / "mcp/A").exists() and not (router.models / ".router-mcp").exists()
    assert (
        "mcp_servers" in (router.models / "A.kcpps").read_text()
        and router.mcp("A", "ping").status_code == 404
    )


def test_with_mcp_off_there_is_no_endpoint_and_old_artifacts_go(fleet):
    router = fleet.standalone({"M": fleet.with_tools(host="kobold"), "Deleted": fleet.with_tools()})
    router.stop()
    (router.models / "Deleted.kcpps").unlink()
    router.start(mcp={"enabled": False})
    assert router.mcp("M", "ping").status_code == router.http.get("/router/mcp").status_code == 404
    assert not list((router.folder / "mcp").iterdir()) and not (router.models / ".router-mcp").exists()
    assert content(router.chat("M")) == "solo" and not fleet.events("server")


def test_mcp_must_be_on_at_the_node_too(fleet):
    master = fleet.master()
    fleet.node("a", {"M": fleet.with_tools()}, mcp={"enabled": False})
    assert master.mcp("M", "initialize").status_code == 404


def test_a_linked_artifact_directory_is_refused_and_a_linked_root_is_fine(fleet):
    router = fleet.router("solo", "standalone", {"Linked": fleet.with_tools(), "Fine": fleet.with_tools()})
    root, target = fleet.home / "root", fleet.home / "target"
    for folder, link in ((root, router.folder / "mcp"), (target, root / "Linked")):
        folder.mkdir()
        link.symlink_to(folder)
    (target / "servers.json").write_text("someone else's")
    router.start()
    assert "symbolic link" in router.row(local_id="Linked")["error"] and router.tools("Fine")
    router.write_model("Linked")
    router.row(local_id="Linked", available=True)
    assert (target / "servers.json").read_text() == "someone else's"


def test_where_the_overlay_cannot_be_written_the_model_still_runs(fleet):
    router = fleet.router("solo", "standalone", {"M": fleet.with_tools(host="kobold")})
    if os.geteuid() == 0:  # root ignores modes, but not a file in the folder's place
        (router.models / ".router-mcp").touch()
    router.models.chmod(0o500)
    assert "echo" in router.start().tool_names("M")
    until(lambda: "skipping the overlay" in router.log)
    router.models.chmod(0o700)


def test_stems_that_differ_only_in_case_are_two_models_and_draw_a_warning(fleet):
    router = fleet.standalone({"Model": {}, "model": {}})
    assert router.ids() == {"solo/Model": "Model", "solo/model": "model"}
    until(lambda: "Model and model would collide" in router.log)
