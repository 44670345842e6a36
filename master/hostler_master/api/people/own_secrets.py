"""The routes by which a person or a key sets the secrets that MCP servers take from them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import AfterValidator, BaseModel, Field

from hostler_common.apis.mcp import SECRET_NAME
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.vault import Vault
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Body, Done, Listing
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.oauth.credentials import SECRETS_PATH
from hostler_master.status.personal_servers import PersonalServers
from hostler_master.store.client import reading, saving
from hostler_master.store.secrets import SECRET

MAX_SECRET_LENGTH = 16 * 1024


def _as_meant(value: str) -> str:
    """A value that was pasted or piped often has a line break after it."""
    if not value.strip() or "\0" in value:
        raise ValueError("must be text that is not blank; to remove a secret, use DELETE")
    return value.strip()


SecretName = Annotated[str, Path(pattern=f"^{SECRET_NAME}$")]


class Secret(Body):
    value: Annotated[str, Field(max_length=MAX_SECRET_LENGTH), AfterValidator(_as_meant)]


class SecretRow(BaseModel):
    name: str
    is_set: bool
    servers: list[str] = Field(description="The MCP servers that take it")


@dataclass
class SecretRoutes:
    vault: Vault
    servers: PersonalServers

    def routes(self) -> APIRouter:
        routes = APIRouter(prefix=SECRETS_PATH, tags=["me"])
        routes.get("")(self.list_secrets)
        routes.put("/{name}", response_model_exclude_none=True)(self.set_secret)
        routes.delete("/{name}", response_model_exclude_none=True)(self.delete_secret)
        return routes

    async def list_secrets(self, caller: CallerOf) -> Listing[SecretRow]:
        """List the names of your secrets, and of those that servers ask for. No value is ever shown."""
        with reading("your secrets"):
            stored = await self.vault.values_of(caller.owner)
        own = {name.removeprefix(SECRET) for name in stored if name.startswith(SECRET)}
        takers: dict[str, set[str]] = defaultdict(set)
        for server in self.servers.visible_to(caller):
            for name in server.secrets:
                takers[name].add(server.name)
        names = sorted(own | takers.keys())
        return Listing(
            data=[SecretRow(name=each, is_set=each in own, servers=sorted(takers[each])) for each in names]
        )

    async def set_secret(self, name: SecretName, secret: Secret, caller: CallerOf) -> Done:
        """Set the value that `${secret:NAME}` has in your calls."""
        return await self._write(caller, "secret_set", name, secret.value)

    async def delete_secret(self, name: SecretName, caller: CallerOf) -> Done:
        """Delete one of your secrets."""
        return await self._write(caller, "secret_delete", name, None)

    async def _write(self, caller: Caller, action: str, name: str, value: str | None) -> Done:
        with audited(caller, action, secret=name), saving():
            await self.vault.write(caller.owner, SECRET + name, value)
        return Done()
