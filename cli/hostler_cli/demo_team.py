"""The demo's users: three named keys that keep sending real requests, for the dashboard to show."""

import random
import time
from collections.abc import Callable
from contextlib import suppress

import httpx2

from hostler_cli.admin_client import AdminClient
from hostler_common.errors import RequestError

KEYS: dict[str, dict[str, object]] = {
    "chat-app": {"allow": ["inference"]},
    "shop-agent": {"allow": ["tools"], "tools": ["get_*", "list_*"]},
    "nightly-job": {"allow": ["inference"], "requests_per_minute": 5, "priority": "low"},
}
PROMPTS = (
    "Good morning.",
    "What does a hostler do?",
    "Write a short poem about a horse that would not be shod.",
)
PRODUCTS = ("saddle", "bridle", "horseshoe", "blanket")
MEAN_PAUSE_SECONDS = 0.7


def keep_busy(master: AdminClient, model: str, toolset: str, is_running: Callable[[], bool]) -> None:
    """Sends the demo team's requests.

    The nightly job asks for more than its limit, so some requests fail. No tool call changes anything.
    """
    secrets = {name: master.post("keys", name=name, **grant)["key"] for name, grant in KEYS.items()}
    agent = AdminClient(master.url, secrets["shop-agent"])
    with httpx2.Client(base_url=master.url, timeout=60) as http:
        while is_running():
            [name] = random.choices(list(KEYS), weights=(5, 3, 2))
            # The visitor may drain, disable or revoke anything.
            with suppress(RequestError, httpx2.HTTPError):
                if name == "shop-agent":
                    arguments = {"product": random.choice(PRODUCTS)}
                    agent.mcp(toolset, "tools/call", name="get_price", arguments=arguments)
                else:
                    messages = [{"role": "user", "content": random.choice(PROMPTS)}]
                    body = {"model": model, "messages": messages, "stream": True}
                    headers = {"Authorization": f"Bearer {secrets[name]}"}
                    http.post("/v1/chat/completions", json=body, headers=headers)
            time.sleep(random.uniform(0, 2 * MEAN_PAUSE_SECONDS))
