"""Tells a key's owner how to set up each kind of client. The command and the dashboard show it. No I/O."""

import json
from collections.abc import Collection
from urllib.parse import urlencode

from pydantic import BaseModel

from hostler_common.apis import mcp, openai
from hostler_master.api.admin.agent_setup import AgentSetup, exports

_CA, _BUNDLE = "~/hostler-ca.pem", "~/hostler-bundle.pem"
# Where Debian, macOS and Red Hat keep the public authorities, which SSL_CERT_FILE would otherwise replace.
_PUBLIC = "/etc/ssl/certs/ca-certificates.crt /etc/ssl/cert.pem /etc/pki/tls/cert.pem"


class SetupStep(BaseModel):
    title: str
    text: str


def trust_steps(ca_pem: str) -> list[SetupStep]:
    steps = {
        "The master has its own certificate authority. Save that first": f"echo '{ca_pem.strip()}' > {_CA}",
        "To trust it in curl, and in clients written in Python or Go": (
            f"cat $(ls {_PUBLIC} 2>/dev/null) {_CA} > {_BUNDLE}\n"
            f"export SSL_CERT_FILE={_BUNDLE} CURL_CA_BUNDLE={_BUNDLE} REQUESTS_CA_BUNDLE={_BUNDLE}"
        ),
        "In clients that run on Node.js": f"export NODE_EXTRA_CA_CERTS={_CA}",
        "In Java": f"keytool -importcert -cacerts -alias hostler -file {_CA}",
        "In the hostler command": f"export HOSTLER_CA_FILE={_CA}",
        "In a browser or a desktop app": f"# import {_CA} as an authority, in its settings or the system's",
    }
    return [SetupStep(title=title, text=text) for title, text in steps.items()]


def client_settings(
    url: str,
    secret: str,
    rights: Collection[str],
    model_with_tools: str | None,
    chat_model: tuple[str, int] | None,
) -> list[SetupStep]:
    """Returns the settings for each kind of client that a key with these rights can be used in.

    `chat_model` has the ID and the context of the model that coding agents are to use.
    """
    mcp_url = f"{url}{mcp.PATH}?{urlencode({'model': model_with_tools or 'MODEL'})}"
    settings = {}
    if "inference" in rights:
        settings["OpenAI clients"] = exports(OPENAI_BASE_URL=url + openai.BASE, OPENAI_API_KEY=secret)
        settings["Anthropic clients"] = exports(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY=secret)
        settings["Ollama's Python client"] = exports(OLLAMA_HOST=url, OLLAMA_API_KEY=secret)
    if "tools" in rights:
        # Qwen Code takes `url` for the older transport, and needs `httpUrl`.
        server = {
            "type": "http",
            "url": mcp_url,
            "httpUrl": mcp_url,
            "headers": {"Authorization": f"Bearer {secret}"},
        }
        settings["MCP clients"] = json.dumps({"mcpServers": {"hostler": server}})
    if "monitor" in rights:
        settings["the hostler command"] = exports(HOSTLER_URL=url, HOSTLER_ADMIN_TOKEN=secret)
    if "inference" in rights:
        has_tools = "tools" in rights and model_with_tools
        settings |= AgentSetup(
            url, secret, *(chat_model or ("MODEL", 0)), mcp_url if has_tools else ""
        ).by_agent()
    return [SetupStep(title=f"For {clients}", text=text) for clients, text in settings.items()]
