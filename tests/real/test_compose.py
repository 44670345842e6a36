"""The real compose files, on a real Docker engine."""

import json
import os
import re
import shutil
import ssl
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import trustme
from testcontainers.compose import DockerCompose

from mcp_tool_router.embedders import onnx_embedder
from tests.support.load import steady
from tests.support.processes import free_port, until
from tests.support.router import FAKES, bearer, rpc_request

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]
DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("HOSTLER_TEST_EVERYTHING") else pytest.skip)(
            "no Docker engine answers"
        )
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", "hostler-test")
    monkeypatch.setenv("HOSTLER_PORT", f"127.0.0.1:{free_port()}")


class Deployment:
    def __init__(self, *files):
        self.compose = DockerCompose(DEPLOY, compose_file_name=list(map(str, files)), build=True)

    def run(self, *arguments):
        result = subprocess.run(
            [*self.compose.compose_command_property, *arguments], cwd=DEPLOY, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def key(self, file):
        return self.run("exec", "-T", "master", "cat", f"/keys/{file}")

    def client(self, role="admin"):
        headers = {"Authorization": f"Bearer {self.key(f'client/{role}')}"}
        return httpx.Client(base_url=f"http://{os.environ['HOSTLER_PORT']}", headers=headers, timeout=120)

    def scale(self, nodes):
        self.run("up", "--detach", "--wait", "--no-recreate", "--no-deps", "--scale", f"node={nodes}", "node")


@contextmanager
def deployed(*files):
    deployment = Deployment(*files)
    try:
        deployment.compose.start()
        yield deployment
    finally:
        print(deployment.run("logs", "--tail", "30"))
        deployment.run("down", "--volumes", "--timeout", "20")


def replicas(client):
    with suppress(httpx.TransportError, ValueError):
        return [
            row["public_id"] for row in client.get("/router/v1/models").json()["data"] if row["available"]
        ]


def add(client, number):
    body, _ = rpc_request("tools/call", {"name": "add", "arguments": {"a": number, "b": 1}})
    reply = client.post("/router/mcp", params={"model": "demo", "affinity": number % 8}, json=body)
    return reply.json().get("result", {}).get("structuredContent") == {"result": number + 1} or reply.text


def test_it_scales_under_load_and_keeps_its_ids_and_keys():
    with deployed("docker-compose.yml") as deployment, deployment.client() as client:
        with steady(*[lambda number: add(client, number)] * 3) as outcomes:
            for nodes in (3, 1):
                deployment.scale(nodes)
                until(lambda nodes=nodes: replicas(client) == ["demo"] * nodes)
        assert set(outcomes) == {True}
        inside = deployment.run(
            "exec", "-T", "node", "sh", "-c", "id -u; find /keys -type f; touch /kcpps/x || uvx --version"
        )
        assert inside.split()[:3] == ["10001", "/keys/cluster/token", "uvx"]
        assert "tools only" in deployment.run("exec", "-T", "master", "hostler", "status")

        deployment.run("down")
        deployment.compose.start()
        assert until(lambda: replicas(client)) == ["demo"] and add(client, 1) is True


def test_tools_that_may_keep_data_answer_at_once_from_a_new_container_with_the_same_id(tmp_path, monkeypatch):
    (tmp_path / "demo.kcpps").write_text(
        (DEPLOY / "kcpps/demo.kcpps").read_text().replace('less": true', 'less": false')
    )
    tmp_path.chmod(0o755)
    monkeypatch.setenv("HOSTLER_KCPPS", str(tmp_path))
    monkeypatch.setenv("HOSTLER_NODE_ID", "gpu-1")
    with deployed("docker-compose.yml") as deployment, deployment.client() as client:
        assert until(lambda: replicas(client)) and add(client, 1) is True
        deployment.run("up", "--detach", "--wait", "--force-recreate", "--no-deps", "node")
        assert until(lambda: replicas(client)) and add(client, 1) is True


def test_an_owners_folder_outlives_the_container(tmp_path, monkeypatch):
    script = 'echo started >> "$NOTES"; exec python -m hostler_cli.demo_tools desk'
    server = {"command": "sh", "args": ["-c", script], "env": {"NOTES": "${personFolder}/notes"}}
    (tmp_path / "demo.mcp.json").write_text(json.dumps({"mcpServers": {"desk": server}}))
    tmp_path.chmod(0o755)
    monkeypatch.setenv("HOSTLER_KCPPS", str(tmp_path))
    monkeypatch.setenv("HOSTLER_NODE_ID", "gpu-1")
    with deployed("docker-compose.yml") as deployment, deployment.client() as client:
        assert until(lambda: replicas(client)) and add(client, 1) is True
        deployment.run("up", "--detach", "--wait", "--force-recreate", "--no-deps", "node")
        assert until(lambda: replicas(client)) and add(client, 1) is True
        notes = deployment.run("exec", "-T", "node", "sh", "-c", "cat /data/people/*/*/files/notes")
        assert notes.split() == ["started"] * 2


def test_meaning_is_on_and_one_variable_turns_on_learning_that_outlives_the_containers(tmp_path, monkeypatch):
    from huggingface_hub.constants import HF_HUB_CACHE

    onnx_embedder()  # downloads it, unless `-m model` has: a container may have no way to the hub
    cache, model = tmp_path / "hub", "models--Xenova--all-MiniLM-L6-v2"
    shutil.copytree(Path(HF_HUB_CACHE, model), cache / model)
    subprocess.run(["chmod", "-R", "a+rX", tmp_path], check=True)
    node = {"volumes": [f"{cache}:/hub:ro"], "environment": {"HF_HUB_CACHE": "/hub"}}
    (override := tmp_path / "hub.yml").write_text(json.dumps({"services": {"node": node}}))
    monkeypatch.setenv("HOSTLER_LEARN", "true")
    with deployed("docker-compose.yml", override) as deployment, deployment.client() as client:

        def best(query):
            body = {"model": "demo", "query": query, "max_tools": 1, "on_no_match": "pinned"}
            return [
                tool["name"] for tool in client.post("/router/v1/tools/select", json=body).json()["tools"]
            ]

        until(lambda: "keywords and meaning" in client.get("/router/v1/nodes").text)
        assert best("mathematics") in (["add"], ["average"])
        assert best("зорбл") == [] and add(client, 1) is True
        until(lambda: best("зорбл") == ["add"])
        deployment.run("down")
        deployment.compose.start()
        assert until(lambda: replicas(client)) and best("зорбл") == ["add"]


def test_a_node_joins_every_master_that_one_name_resolves_to(tmp_path):
    (override := tmp_path / "two.yml").write_text("services: {master: {scale: 2, ports: !reset []}}")
    with deployed("docker-compose.yml", override) as deployment:
        for index in "12":
            command = ("exec", "-T", "--index", index, "master", "hostler", "status", "--json")
            until(lambda command=command: json.loads(deployment.run(*command))["nodes"], 60)


def test_a_second_host_joins_and_serves_its_own_model(provided, tmp_path, monkeypatch):
    weights, program = (
        provided("MODEL", "a GGUF file"),
        provided("OLD_LLAMA_SERVER", "a llama-server in PREFIX/bin"),
    )
    (tmp_path / "own.kcpps").write_text(json.dumps({"model_param": f"/models/{weights.name}", "threads": 1}))
    tmp_path.chmod(0o755)
    # The image under test may be built on a base that has no llama-server.
    mounts = [f"{program.parents[1]}:/opt/llama:ro"]
    node = {
        "volumes": mounts,
        "environment": {"PATH": "/opt/llama/bin:/opt/hostler/bin"},
        "network_mode": "host",
    }
    (override := tmp_path / "llama.yml").write_text(json.dumps({"services": {"node": node}}))
    monkeypatch.setenv("HOSTLER_ROUTE_PORT", route := f"127.0.0.1:{free_port()}")
    with deployed("docker-compose.yml", "publish-route.yml") as first, first.client("inference") as client:
        second_host = {
            "MASTER": route,
            "CLUSTER_TOKEN": first.key("cluster/token"),
            "KCPPS": tmp_path,
            "MODELS": weights.parent,
        }
        with monkeypatch.context() as there:
            there.setenv("COMPOSE_PROJECT_NAME", "hostler-test-second")
            for name, value in second_host.items():
                there.setenv(f"HOSTLER_{name}", str(value))
            with deployed("join.yml", override):
                reply = client.post(
                    "/v1/completions", json={"model": "own", "prompt": "A horse", "max_tokens": 3}
                )
                assert reply.json()["choices"][0]["text"]


def test_a_declared_model_follows_a_scale_from_one_node_to_three(
    provided, split_model, tmp_path, monkeypatch
):
    def chat(number):
        body = {"model": "smol", "messages": [{"role": "user", "content": f"Say {number}"}], "max_tokens": 2}
        reply = client.post("/v1/chat/completions", json=body, headers=inference)
        assert reply.json()["choices"][0]["message"]["content"]
        return reply.headers["X-Hostler-Node"]

    program = provided("OLD_LLAMA_SERVER", "a llama-server in PREFIX/bin")
    node = {
        "volumes": [f"{program.parents[1]}:/opt/llama:ro"],
        "environment": {"PATH": "/opt/llama/bin:/opt/hostler/bin"},
    }
    hub = {
        "image": os.environ.get("BASE_IMAGE", "python:3.11-slim"),
        "init": True,
        "command": ["python", "/fakes/hub.py", "hub", "8000", "/weights"],
        "volumes": [f"{FAKES}:/fakes:ro", f"{split_model}:/weights:ro"],
        "healthcheck": {
            "test": ["CMD", "python", "-c", "import socket; socket.create_connection(('hub', 8000))"],
            "interval": "1s",
            "retries": 60,
        },
    }
    (override := tmp_path / "hub.yml").write_text(json.dumps({"services": {"node": node, "hub": hub}}))
    monkeypatch.setenv("HF_ENDPOINT", "http://hub:8000")
    with deployed("docker-compose.yml", override) as deployment, deployment.client() as client:
        apply = "exec -T master hostler model apply hf:acme/m --name smol --replicas 3 --context 256"
        assert "smol is ready on" in deployment.run(*apply.split())
        inference = bearer(deployment.key("client/inference"))
        answered = {chat(0)}
        deployment.scale(3)
        until(lambda: client.get("/router/v1/declarations/smol").json()["loaded"] == 3, 120)
        # Among idle replicas, a hash of the conversation decides. So it takes many to be sure of each.
        answered |= set(map(chat, range(1, 50)))
        assert len(answered) == 3 and replicas(client) == ["demo"] * 3 + ["smol"] * 3
        assert deployment.run("logs", "hub").count(" from 0.") == 2  # the containers share their cache


def test_a_changed_build_option_rebuilds_the_image_on_a_base_that_has_no_python(monkeypatch):
    base = "hostler-test-without-python"
    recipe = (
        f"FROM {os.environ.get('LLAMA_IMAGE', 'ubuntu:24.04')}\nRUN rm -rf /usr/bin/python* /usr/lib/python3*"
    )
    subprocess.run(["docker", "build", "--quiet", "--tag", base, "-"], input=recipe.encode(), check=True)
    with deployed("docker-compose.yml") as deployment, deployment.client() as client:
        master = deployment.run("ps", "--quiet", "master")
        deployment.run("up", "--detach", "--wait", "--scale", "node=2")
        assert deployment.run("ps", "--quiet", "master") == master
        monkeypatch.setenv("LLAMA_IMAGE", base)
        deployment.run("up", "--detach", "--wait")
        inside = deployment.run(
            "exec", "-T", "node", "sh", "-c", "ls /usr/bin/python3 || realpath $(which python)"
        )
        assert inside.startswith("/opt/hostler/python/")
        assert until(lambda: replicas(client)) == ["demo"] and add(client, 1) is True


def test_the_filesystem_server_is_confined_in_the_nodes_container(tmp_path, monkeypatch, node_program):
    script = "/modules/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
    files = {"command": "/nodejs/bin/node", "args": [script, "/", "${workspaceFolder}", "${userHome}"]}
    files["env"] = {"OPENSSL_CONF": "/dev/null"}  # conda-forge's Node.js looks where it was installed
    other = {"command": "true", "env": {"PASSWORD": "another-toolsets-password"}}
    for name, server in (("dev", files), ("other", other)):
        (tmp_path / f"{name}.mcp.json").write_text(json.dumps({"mcpServers": {name: server}}))
    tmp_path.chmod(0o755)
    modules = Path(__file__).with_name("node_modules")
    mounts = [f"{node_program.parents[1]}:/nodejs:ro", f"{modules}:/modules/node_modules:ro"]
    (override := tmp_path / "node.yml").write_text(json.dumps({"services": {"node": {"volumes": mounts}}}))
    monkeypatch.setenv("HOSTLER_KCPPS", str(tmp_path))
    with deployed("docker-compose.yml", override) as deployment, deployment.client() as client:

        def call(tool, path, **more):
            body, _ = rpc_request("tools/call", {"name": tool, "arguments": {"path": path, **more}})
            reply = client.post("/router/mcp?model=dev", json=body)
            assert reply.is_success, reply.text
            return reply.json()["result"]["content"][0]["text"]

        until(lambda: "dev" in (replicas(client) or ()))
        assert (
            "Success" in call("write_file", "/tmp/note", content="kept")
            and call("read_text_file", "/tmp/note") == "kept"
        )
        for path in (
            "/keys/cluster/token",
            "/etc/hostler/config.yaml",
            "/kcpps/other.mcp.json",
            "/proc/1/environ",
        ):
            assert deployment.run("exec", "-T", "node", "cat", path) and "EACCES" in call(
                "read_text_file", path
            )
        assert "EACCES" in call("write_file", "/data/planted", content="x")


def test_keys_are_taken_beyond_loopback_only_over_https(monkeypatch):
    monkeypatch.setenv("HOSTLER_PORT", str(port := free_port()))
    with deployed("docker-compose.yml") as deployment:
        assert deployment.run("port", "master", "8080") == f"127.0.0.1:{port}"
    monkeypatch.delenv("HOSTLER_PORT")
    monkeypatch.setenv("HOSTLER_TLS_NAMES", "127.0.0.2,llm.example.com")
    (published,) = json.loads(Deployment("docker-compose.yml").run("config", "--format", "json"))["services"][
        "master"
    ]["ports"]
    assert published["host_ip"] == "127.0.0.1"
    with deployed("docker-compose.yml", "private-ca.yml") as deployment:
        assert deployment.run("port", "master", "8080") == "0.0.0.0:8080"
        printed = deployment.run("exec", "-T", "master", "hostler", "key", "add", "ann")
        trust = ssl.create_default_context(cadata=re.search("'(-----BEGIN[^']*)'", printed)[1])
        url, key = (re.search(f"OPENAI_{name}=(.*)", printed)[1] for name in ("BASE_URL", "API_KEY"))
        assert (
            url == "https://127.0.0.2:8080/v1"
            and httpx.get(f"{url}/models", headers=bearer(key), verify=trust).is_success
        )


def test_a_certificate_of_ones_own_is_served_on_every_address(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.2").private_key_and_cert_chain_pem.write_to_path(tmp_path / "fullchain.pem")
    shutil.copy(tmp_path / "fullchain.pem", tmp_path / "key.pem")
    tmp_path.chmod(0o755)
    monkeypatch.delenv("HOSTLER_PORT")
    monkeypatch.setenv("HOSTLER_TLS", str(tmp_path))
    with deployed("docker-compose.yml", "certificate.yml"):
        trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        assert httpx.get("https://127.0.0.2:8080/ping", verify=trust).is_success


def test_the_gpu_image_has_a_name_of_its_own(monkeypatch):
    for name in ("GPUS", "MASTER", "CLUSTER_TOKEN"):
        monkeypatch.setenv(f"HOSTLER_{name}", "0")
    for base in ("docker-compose.yml", "join.yml"):
        cpu, gpu = (
            set(Deployment(base, *more).run("config", "--images").split()) for more in ([], ["nvidia.yml"])
        )
        assert (cpu - gpu, gpu - cpu) == ({"hostler-test-node"}, {"hostler-test-node-nvidia"})


@pytest.mark.parametrize("override", ["nvidia.yml", "postgres.yml", "secrets.yml"])
def test_no_override_gives_a_node_more_than_the_cluster_token(override, monkeypatch):
    monkeypatch.setenv("HOSTLER_GPUS", "0,1")
    monkeypatch.setenv("HOSTLER_SECRETS", "/etc/hostler")
    node = json.loads(Deployment("docker-compose.yml", override).run("config", "--format", "json"))[
        "services"
    ]["node"]
    sources = {
        mount["source"] for mount in node["volumes"] + node.get("secrets", []) if mount.get("type") != "bind"
    }
    assert sources <= {"cluster-key", "cluster", "cache", "people"} and "ports" not in node
