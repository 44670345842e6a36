"""The rows in which the listing routes show replicas and nodes."""

from typing import Literal

from pydantic import BaseModel, Field, computed_field


class DownloadRow(BaseModel):
    bytes: int
    size: int | None = Field(description="Null until the hub has listed the files")
    bytes_per_second: int
    error: str | None = Field(description="Why the last attempt failed. Another follows")


class AliasRow(BaseModel):
    name: str
    models: list[str]
    serving: str | None = Field(description="The first of them that has a replica up")


class ReplicaRow(BaseModel):
    public_id: str | None = Field(description="Null for a broken file or a download that has never had an ID")
    aliases: list[str] = []
    local_id: str
    node_id: str | None = Field(default=None, description="Null for an ID whose nodes are all long gone")
    available: bool = False
    loaded: bool = False
    state: str = Field(
        default="down",
        description="downloading, stopped, loading, ready, unresponsive, stopping, broken or down",
    )
    disabled: bool = False
    resting: bool = Field(default=False, description="Its circuit breaker is open, after repeated failures")
    error: str | None = None
    declared: bool = Field(default=False, description="It comes from a declaration, and not from a file")
    kept: bool = Field(default=False, description="It is one of its declaration's `replicas`")
    download: DownloadRow | None = Field(default=None, description="Of its weights, or of its next ones")
    differs: dict[str, list[str]] = Field(
        default={}, description="By same-named model, the fields that differ"
    )
    leases: int = Field(default=0, description="Requests that this master has on it")
    queued: int = 0
    gpus: list[int] = []
    memory: int | None = Field(default=None, description="The bytes that it needs, if it is placed by memory")
    memory_source: str | None = Field(default=None, description="declared, measured, estimated or raised")
    too_large: bool = Field(default=False, description="For its node's devices, so it spills or is refused")
    spills_to_ram: bool = False
    warnings: list[str] = Field(default=[], description="Of settings that do nothing")
    mcp_enabled: bool = False
    tool_host: str = ""
    tool_home: bool = False
    tool_errors: dict[str, str] = {}
    toolsets: list[str] = Field(default=[], description="Those that it uses. A toolset names itself")
    backend_mode: str = ""
    capabilities: list[str] = []
    has_llm: bool = False
    has_embeddings: bool = False
    has_multimodal: bool = False
    filename: str = ""
    size: int = 0
    created: int = 0
    model_hash: str = ""
    loads: int = 0
    evictions: int = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> str:
        """The word to show for it: its `state`, or disabled, resting, failed or tools only."""
        if self.disabled:
            return "disabled"
        if self.state == "stopped" and not self.model_hash:
            return "tools only"
        if self.state == "stopped" and self.error:
            return "failed"
        return "resting" if self.resting and self.state in ("ready", "stopped") else self.state


class OccupantRow(BaseModel):
    local_id: str
    reserved: int
    used: int | None = Field(description="As measured")


class DeviceRow(BaseModel):
    """Sizes are in bytes. What cannot be measured is null."""

    index: int | None = Field(description="As in backend.gpus; null when the machine is one unit")
    name: str
    total: int | None
    used_by_others: int | None
    reserved: int | None = Field(description="For this node's models")
    models: list[OccupantRow] = Field(description="Those that it is reserved for")
    utilization: int | None = Field(description="In percent")
    error: str | None = Field(description="Why nothing is placed on it")


class NodeRow(BaseModel):
    node_id: str
    state: Literal["up", "drained", "stopping", "down"]
    available: bool
    drained: bool = Field(description="It stays so while it is down")
    address: str
    version: str
    gpus: list[int] = Field(description="Empty when the machine is one unit")
    devices: list[DeviceRow] = Field(description="At its last heartbeat")
    models: int
    loaded: list[str]
    leases: int = Field(description="Requests that this master has on it")
    active: int = Field(description="Requests on its backends, from all masters, at its last heartbeat")
    queued: int
    labels: dict[str, str]
    from_master: str = Field(description="Which declarations it takes: none, hub or any")
    declaration_errors: dict[str, str] = Field(description="By name, why it does not use a declaration")
    ranking: str
    ranking_error: str | None
    error: str | None


class RefusedRow(BaseModel):
    node_id: str | None = Field(description="As the node claims")
    address: str
    reason: str
    attempts: int
