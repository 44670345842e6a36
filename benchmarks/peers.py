"""Starts the routers that Hostler is compared with, on loopback, with telemetry and update checks off."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.support.processes import free_port, until
from tests.support.router import KEYS

QUIET = {
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
NGINX = """
daemon off; master_process off; pid {folder}/nginx-{port}.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 1000000; client_body_buffer_size 1m;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream next {{ server 127.0.0.1:{upstream}; keepalive 64; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://next; proxy_http_version 1.1;
            proxy_set_header Connection ""; proxy_buffering off;
        }}
    }}
}}
"""


@contextmanager
def serving(command, port, folder):
    log = folder / f"{port}.log"

    def answers():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/ping", trust_env=False)

    with log.open("wb") as file:
        process = subprocess.Popen(map(str, command), env=os.environ | QUIET, stdout=file, stderr=file)
    try:
        until(answers, 180)
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def nginx(program, port, upstream, folder):
    config = folder / f"nginx-{port}.conf"
    config.write_text(NGINX.format(folder=folder, port=port, upstream=upstream))
    return serving([program, "-e", "stderr", "-c", config], port, folder)


def litellm(program, port, upstream, folder):
    backend = {"model": "openai/chat", "api_base": f"http://127.0.0.1:{upstream}/v1", "api_key": "unused"}
    settings = {
        "model_list": [{"model_name": "chat", "litellm_params": backend}],
        "general_settings": {"master_key": KEYS["inference"]},
    }
    config = folder / "litellm.yaml"
    config.write_text(json.dumps(settings))
    listener = ["--host", "127.0.0.1", "--port", port]
    return serving([program, "--config", config, *listener, "--telemetry", "False"], port, folder)


def smg(program, port, upstreams, folder):
    """It logs no requests, and checks no key."""
    workers = ["--worker-urls", *(f"http://127.0.0.1:{upstream}" for upstream in upstreams)]
    listeners = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    quiet = ["--log-level", "warn", "--history-backend", "none", "--disable-tokenizer-autoload"]
    return serving([program, "launch", "--policy", "cache_aware", *workers, *listeners, *quiet], port, folder)


def healthy_workers(smg_url):
    workers = httpx.get(f"{smg_url}/workers", trust_env=False).json()["workers"]
    return sum(worker["is_healthy"] for worker in workers)


def llama_router(program, port, models, settings, folder):
    """llama-server's own router, with room for one of `models`. Each is started with the `settings`."""
    lines = ["version = 1", "[*]", *(f"{key} = {value}" for key, value in settings.items())]
    lines += [line for name, weights in models.items() for line in (f"[{name}]", f"model = {weights}")]
    (presets := folder / "presets.ini").write_text("\n".join(lines) + "\n")
    listener = ["--host", "127.0.0.1", "--port", port, "--offline"]
    return serving([program, "--models-preset", presets, "--models-max", 1, *listener], port, folder)


def fastmcp(port, upstream, size, folder):
    return serving([sys.executable, "-m", __name__, port, upstream, size], port, folder)


async def _serve_fastmcp(port, upstream, size):
    """Its fastest form: one connected client, and stateless JSON replies."""
    import uvicorn
    from fastmcp import Client
    from fastmcp.server import create_proxy

    async with Client(f"http://127.0.0.1:{upstream}/mcp/{size}") as client:
        app = create_proxy(client).http_app(path=f"/mcp/{size}", stateless_http=True, json_response=True)
        await uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning")).serve()


if __name__ == "__main__":
    import uvloop

    with suppress(asyncio.CancelledError):
        uvloop.run(_serve_fastmcp(*map(int, sys.argv[1:])))
