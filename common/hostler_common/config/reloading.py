"""Reads a running router's config again, and applies what can change without a restart."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hostler_common.config.certificates import Certificates, read_certificates
from hostler_common.config.file import Findings, read_config, rule_problems
from hostler_common.config.settings import Config, Section
from hostler_common.errors import ConfigError, Problem
from hostler_common.logs import audit

log = logging.getLogger("hostler")

READ_SECONDS = 10

# A name that ends in a dot stands for its whole section.
_LIVE = (
    *("auth.", "security.", "limits.", "logging.", "models.aliases", "models.media_hosts"),
    *("ranking.max_tools", "ranking.learn", "ranking.publish_every", "ranking.examples_model"),
    *("server.allowed_cidrs", "server.allowed_origins", "server.public_url", "server.tls"),
    *("cluster.token", "cluster.tls", "cluster.master", "cluster.master_url"),
)
# Backends and MCP servers are given these when they start.
_FIXED_WITH_MODELS = ("limits.tool_timeout", "limits.max_control_body_mb")


@dataclass
class Reloaded:
    """Names of keys, and never their values."""

    changed: list[str] = field(default_factory=list)
    needs_restart: list[str] = field(default_factory=list)


class LiveConfig:
    """Owns the config and the certificates of one process. A reload takes effect whole, or not at all."""

    def __init__(
        self, config: Config, certificates: Certificates | None = None, profile: str | None = None
    ) -> None:
        """`profile` is the command line's, which goes on overriding the file."""
        self.config = config
        self.certificates = certificates or Certificates()
        self.listeners: list[Callable[[], object]] = []  # for those who keep something derived from either
        self._profile = profile
        self.hosts_models = config.hosts_models
        self._reloading = asyncio.Lock()

    async def reload(self, asked_by: str) -> Reloaded:
        """Logs the outcome. Raises ConfigError, with nothing changed."""
        async with self._reloading:
            try:
                outcome, merged, certificates = await self._read_in_time()
            except ConfigError as error:
                for problem in error.problems:
                    log.error("the reload changed nothing: %s", problem)
                raise
            for key in outcome.changed:
                _copy_setting(key, merged, self.config)
            if certificates != self.certificates:
                outcome.changed.append("certificates")
            self.certificates = certificates
            for listener in self.listeners:
                listener()
        audit(asked_by, "reload", changed=",".join(outcome.changed) or "nothing")
        if outcome.needs_restart:
            log.warning("these changes need a restart: %s", ", ".join(outcome.needs_restart))
        return outcome

    async def _read_in_time(self) -> tuple[Reloaded, Config, Certificates]:
        try:
            return await asyncio.wait_for(asyncio.to_thread(self._read), READ_SECONDS)
        except TimeoutError:
            message = f"was not read within {READ_SECONDS} s; check its disk"
            raise ConfigError([Problem(str(self.config.file), "", message)]) from None

    def _read(self) -> tuple[Reloaded, Config, Certificates]:
        read = read_config(self.config.file, profile=self._profile)
        for warning in read.warnings:
            log.warning("%s", warning)
        wanted = read.require_config()
        outcome = _compare(self.config, wanted, self.hosts_models)
        merged = self.config.model_copy(deep=True)
        for key in outcome.changed:
            _copy_setting(key, wanted, merged)
        # The file may be safe only together with a change that must wait, such as a loopback bind.
        findings = Findings(str(merged.file), merged)
        for key, message in dict([*_opened_routes(self.config, merged), *rule_problems(merged)]).items():
            findings.add(key, message)
        return outcome, findings.require_config(), read_certificates(merged)


def _compare(running: Config, wanted: Config, hosts_models: bool) -> Reloaded:
    outcome = Reloaded()
    for section_name, section in running:
        for name, old in section if isinstance(section, Section) else ():
            key, new = f"{section_name}.{name}", getattr(getattr(wanted, section_name), name)
            if new == old:
                continue
            is_live = key in _LIVE or f"{section_name}." in _LIVE
            switches_tls = key == "server.tls" and any(tls is None or tls.private_ca for tls in (old, new))
            is_fixed = switches_tls or (hosts_models and key in _FIXED_WITH_MODELS)
            (outcome.changed if is_live and not is_fixed else outcome.needs_restart).append(key)
    return outcome


def _opened_routes(running: Config, merged: Config) -> Iterator[tuple[str, str]]:
    """Yields a problem if a reload would remove the last key, as a file that was cut short often would."""
    if merged.cluster.role == "node" or merged.security.profile != "secure":
        return
    if merged.auth.oidc:
        return
    opened = "without it, routes would be open to anyone; put another key here, or restart to open them"
    if running.auth.oidc and not merged.auth.inference_keys:
        yield "auth.inference_keys", f"is empty, auth.oidc is gone, and {opened}"
    if running.auth.inference_keys and not merged.auth.inference_keys:
        yield "auth.inference_keys", f"has lost its last key, and {opened}"
    if running.auth.admin_keys and not (merged.auth.admin_keys or merged.auth.inference_keys):
        yield "auth.admin_keys", f"has lost its last key, and {opened}"


def _copy_setting(key: str, source: Config, target: Config) -> None:
    section, name = key.split(".")
    setattr(getattr(target, section), name, getattr(getattr(source, section), name))
