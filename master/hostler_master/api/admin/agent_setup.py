"""The settings that point each coding agent at the master. No I/O."""

import json
import shlex
from dataclasses import dataclass
from functools import partial
from typing import Any

from hostler_common.apis import openai

MAX_REPLY_TOKENS = 32_000


def exports(**variables: object) -> str:
    """Returns shell lines that set each variable that has a value."""
    return "\n".join(f"export {name}={shlex.quote(str(value))}" for name, value in variables.items() if value)


@dataclass
class AgentSetup:
    url: str
    secret: str
    model: str
    context: int  # It is 0 if the model's is unknown.
    mcp_url: str  # It is empty if the key has no tools to use.

    def by_agent(self) -> dict[str, str]:
        """Returns the text to paste, by the agent and the place for it."""
        settings = {
            "Claude Code": self._claude_code(),
            "Codex, at the top of ~/.codex/config.toml": self._codex(),
            "OpenCode, in ~/.config/opencode/opencode.json": json.dumps(self._opencode()),
            "Qwen Code, in ~/.qwen/settings.json": json.dumps(self._qwen_code()),
            "Aider": exports(
                AIDER_MODEL=f"openai/{self.model}",
                AIDER_OPENAI_API_BASE=self._base,
                AIDER_OPENAI_API_KEY=self.secret,
            ),
        }
        if self.context:
            settings["Aider, in ~/.aider.model.metadata.json"] = json.dumps(self._aider_metadata())
        return settings

    @property
    def _base(self) -> str:
        return self.url + openai.BASE

    @property
    def _reply_tokens(self) -> int:
        """Agents keep this much of the context free, so their own default would leave a small one no room."""
        return min(self.context // 4, MAX_REPLY_TOKENS)

    @property
    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.secret}"}

    def _claude_code(self) -> str:
        variables = exports(
            ANTHROPIC_BASE_URL=self.url,
            ANTHROPIC_AUTH_TOKEN=self.secret,
            ANTHROPIC_MODEL=self.model,
            # Its subagents and small tasks would otherwise name Anthropic's models.
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": self.model for size in ("OPUS", "SONNET", "HAIKU")},
            CLAUDE_CODE_MAX_CONTEXT_TOKENS=self.context,
            CLAUDE_CODE_MAX_OUTPUT_TOKENS=self._reply_tokens,
        )
        header = f"Authorization: Bearer {self.secret}"
        add = ["claude", "mcp", "add", "-s", "user", "-t", "http", "hostler", self.mcp_url, "-H", header]
        return f"{variables}\n{shlex.join(add)}" if self.mcp_url else variables

    def _codex(self) -> str:
        """A string in JSON is one in TOML too."""
        quote = partial(json.dumps, ensure_ascii=False)
        headers = f"http_headers = {{ Authorization = {quote(f'Bearer {self.secret}')} }}"
        lines = [f"model = {quote(self.model)}", 'model_provider = "hostler"', 'web_search = "disabled"']
        lines += [f"model_context_window = {self.context}"] if self.context else []
        lines += ["[model_providers.hostler]", 'name = "Hostler"', f"base_url = {quote(self._base)}", headers]
        lines += ["[mcp_servers.hostler]", f"url = {quote(self.mcp_url)}", headers] if self.mcp_url else []
        return "\n".join(lines)

    def _opencode(self) -> dict[str, Any]:
        limits = {"limit": {"context": self.context, "output": self._reply_tokens}} if self.context else {}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": self._base, "apiKey": self.secret},
            "models": {self.model: limits},
        }
        server = {"type": "remote", "url": self.mcp_url, "headers": self._headers}
        tools = {"mcp": {"hostler": server}} if self.mcp_url else {}
        return {"model": f"hostler/{self.model}", "provider": {"hostler": provider}, **tools}

    def _qwen_code(self) -> dict[str, Any]:
        limits = {"generationConfig": {"contextWindowSize": self.context}} if self.context else {}
        tools = {"mcpServers": {"hostler": {"httpUrl": self.mcp_url, "headers": self._headers}}}
        return {
            "security": {"auth": {"selectedType": "openai", "baseUrl": self._base, "apiKey": self.secret}},
            "model": {"name": self.model, **limits},
            **(tools if self.mcp_url else {}),
        }

    def _aider_metadata(self) -> dict[str, Any]:
        limits = {"max_input_tokens": self.context, "max_output_tokens": self._reply_tokens}
        return {f"openai/{self.model}": {**limits, "litellm_provider": "openai", "mode": "chat"}}
