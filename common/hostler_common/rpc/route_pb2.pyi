from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NodeMessage(_message.Message):
    __slots__ = ("hello", "snapshot", "heartbeat", "sent_prompts")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    SENT_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    snapshot: Snapshot
    heartbeat: Heartbeat
    sent_prompts: SentPrompts
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., sent_prompts: _Optional[_Union[SentPrompts, _Mapping]] = ...) -> None: ...

class SentPrompts(_message.Message):
    __slots__ = ("prompts", "loads")
    class LoadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ModelLoad
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ModelLoad, _Mapping]] = ...) -> None: ...
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[SentPrompt]
    loads: _containers.MessageMap[str, ModelLoad]
    def __init__(self, prompts: _Optional[_Iterable[_Union[SentPrompt, _Mapping]]] = ..., loads: _Optional[_Mapping[str, ModelLoad]] = ...) -> None: ...

class ModelLoad(_message.Message):
    __slots__ = ("requests", "unread_tokens")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    UNREAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    unread_tokens: int
    def __init__(self, requests: _Optional[int] = ..., unread_tokens: _Optional[int] = ...) -> None: ...

class SentPrompt(_message.Message):
    __slots__ = ("local_id", "prefixes")
    LOCAL_ID_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    local_id: str
    prefixes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, local_id: _Optional[str] = ..., prefixes: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("route_version", "node_id", "instance", "version", "uplink", "snapshot", "only_checks")
    ROUTE_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPLINK_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    ONLY_CHECKS_FIELD_NUMBER: _ClassVar[int]
    route_version: int
    node_id: str
    instance: str
    version: str
    uplink: str
    snapshot: Snapshot
    only_checks: bool
    def __init__(self, route_version: _Optional[int] = ..., node_id: _Optional[str] = ..., instance: _Optional[str] = ..., version: _Optional[str] = ..., uplink: _Optional[str] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., only_checks: _Optional[bool] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("models", "gpus", "stopping", "ranking", "ranking_error", "error", "token_proofs", "labels", "from_master", "observed_states", "downloads", "has_gpu", "learns", "examples_model")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODELS_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    RANKING_FIELD_NUMBER: _ClassVar[int]
    RANKING_ERROR_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TOKEN_PROOFS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    FROM_MASTER_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_STATES_FIELD_NUMBER: _ClassVar[int]
    DOWNLOADS_FIELD_NUMBER: _ClassVar[int]
    HAS_GPU_FIELD_NUMBER: _ClassVar[int]
    LEARNS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_MODEL_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    gpus: _containers.RepeatedScalarFieldContainer[int]
    stopping: bool
    ranking: str
    ranking_error: str
    error: str
    token_proofs: _containers.RepeatedScalarFieldContainer[bytes]
    labels: _containers.ScalarMap[str, str]
    from_master: str
    observed_states: _containers.RepeatedCompositeFieldContainer[ObservedState]
    downloads: _containers.RepeatedCompositeFieldContainer[Download]
    has_gpu: bool
    learns: bool
    examples_model: str
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., gpus: _Optional[_Iterable[int]] = ..., stopping: _Optional[bool] = ..., ranking: _Optional[str] = ..., ranking_error: _Optional[str] = ..., error: _Optional[str] = ..., token_proofs: _Optional[_Iterable[bytes]] = ..., labels: _Optional[_Mapping[str, str]] = ..., from_master: _Optional[str] = ..., observed_states: _Optional[_Iterable[_Union[ObservedState, _Mapping]]] = ..., downloads: _Optional[_Iterable[_Union[Download, _Mapping]]] = ..., has_gpu: _Optional[bool] = ..., learns: _Optional[bool] = ..., examples_model: _Optional[str] = ...) -> None: ...

class Download(_message.Message):
    __slots__ = ("local_id", "size", "error")
    LOCAL_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    local_id: str
    size: int
    error: str
    def __init__(self, local_id: _Optional[str] = ..., size: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("version", "applied", "switch", "keep_loaded")
    class Switch(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WAIT: _ClassVar[Assignment.Switch]
        IF_IDLE: _ClassVar[Assignment.Switch]
        NOW: _ClassVar[Assignment.Switch]
    WAIT: Assignment.Switch
    IF_IDLE: Assignment.Switch
    NOW: Assignment.Switch
    VERSION_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    SWITCH_FIELD_NUMBER: _ClassVar[int]
    KEEP_LOADED_FIELD_NUMBER: _ClassVar[int]
    version: str
    applied: int
    switch: Assignment.Switch
    keep_loaded: bool
    def __init__(self, version: _Optional[str] = ..., applied: _Optional[int] = ..., switch: _Optional[_Union[Assignment.Switch, str]] = ..., keep_loaded: _Optional[bool] = ...) -> None: ...

class DesiredState(_message.Message):
    __slots__ = ("name", "revision", "assignment", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    revision: int
    assignment: Assignment
    version: bytes
    def __init__(self, name: _Optional[str] = ..., revision: _Optional[int] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., version: _Optional[bytes] = ...) -> None: ...

class ObservedState(_message.Message):
    __slots__ = ("name", "revision", "assignment", "stage", "serving", "error", "load_error")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOAD_ERROR_FIELD_NUMBER: _ClassVar[int]
    name: str
    revision: int
    assignment: Assignment
    stage: str
    serving: str
    error: str
    load_error: str
    def __init__(self, name: _Optional[str] = ..., revision: _Optional[int] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., stage: _Optional[str] = ..., serving: _Optional[str] = ..., error: _Optional[str] = ..., load_error: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("local_id", "identity", "weights", "identity_parts", "error", "backend", "state", "fits", "slots", "mcp", "tool_host", "tool_errors", "capabilities", "gpus", "size", "created", "filename", "loads", "evictions", "load_failed_after_eviction", "toolsets", "toolset_digest", "mcp_capabilities", "memory", "memory_source", "too_large", "spills", "warnings", "updating", "card", "bytes_on_gpus", "settings", "contents", "is_hashing", "version", "tools_digest", "tools_are_stateless", "shares_cache", "saves_conversations", "has_weights_in_ram", "personal_servers", "has_untried_urls")
    class IdentityPartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ToolErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LOCAL_ID_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_PARTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    MCP_FIELD_NUMBER: _ClassVar[int]
    TOOL_HOST_FIELD_NUMBER: _ClassVar[int]
    TOOL_ERRORS_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    FILENAME_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FAILED_AFTER_EVICTION_FIELD_NUMBER: _ClassVar[int]
    TOOLSETS_FIELD_NUMBER: _ClassVar[int]
    TOOLSET_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MCP_CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    TOO_LARGE_FIELD_NUMBER: _ClassVar[int]
    SPILLS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    BYTES_ON_GPUS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    IS_HASHING_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOOLS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TOOLS_ARE_STATELESS_FIELD_NUMBER: _ClassVar[int]
    SHARES_CACHE_FIELD_NUMBER: _ClassVar[int]
    SAVES_CONVERSATIONS_FIELD_NUMBER: _ClassVar[int]
    HAS_WEIGHTS_IN_RAM_FIELD_NUMBER: _ClassVar[int]
    PERSONAL_SERVERS_FIELD_NUMBER: _ClassVar[int]
    HAS_UNTRIED_URLS_FIELD_NUMBER: _ClassVar[int]
    local_id: str
    identity: str
    weights: str
    identity_parts: _containers.ScalarMap[str, str]
    error: str
    backend: str
    state: str
    fits: bool
    slots: int
    mcp: bool
    tool_host: str
    tool_errors: _containers.ScalarMap[str, str]
    capabilities: _containers.RepeatedScalarFieldContainer[str]
    gpus: _containers.RepeatedScalarFieldContainer[int]
    size: int
    created: int
    filename: str
    loads: int
    evictions: int
    load_failed_after_eviction: bool
    toolsets: _containers.RepeatedScalarFieldContainer[str]
    toolset_digest: str
    mcp_capabilities: _containers.RepeatedScalarFieldContainer[str]
    memory: int
    memory_source: str
    too_large: bool
    spills: bool
    warnings: _containers.RepeatedScalarFieldContainer[str]
    updating: bool
    card: ModelCard
    bytes_on_gpus: int
    settings: str
    contents: str
    is_hashing: bool
    version: str
    tools_digest: str
    tools_are_stateless: bool
    shares_cache: bool
    saves_conversations: bool
    has_weights_in_ram: bool
    personal_servers: _containers.RepeatedCompositeFieldContainer[PersonalServer]
    has_untried_urls: bool
    def __init__(self, local_id: _Optional[str] = ..., identity: _Optional[str] = ..., weights: _Optional[str] = ..., identity_parts: _Optional[_Mapping[str, str]] = ..., error: _Optional[str] = ..., backend: _Optional[str] = ..., state: _Optional[str] = ..., fits: _Optional[bool] = ..., slots: _Optional[int] = ..., mcp: _Optional[bool] = ..., tool_host: _Optional[str] = ..., tool_errors: _Optional[_Mapping[str, str]] = ..., capabilities: _Optional[_Iterable[str]] = ..., gpus: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., created: _Optional[int] = ..., filename: _Optional[str] = ..., loads: _Optional[int] = ..., evictions: _Optional[int] = ..., load_failed_after_eviction: _Optional[bool] = ..., toolsets: _Optional[_Iterable[str]] = ..., toolset_digest: _Optional[str] = ..., mcp_capabilities: _Optional[_Iterable[str]] = ..., memory: _Optional[int] = ..., memory_source: _Optional[str] = ..., too_large: _Optional[bool] = ..., spills: _Optional[bool] = ..., warnings: _Optional[_Iterable[str]] = ..., updating: _Optional[bool] = ..., card: _Optional[_Union[ModelCard, _Mapping]] = ..., bytes_on_gpus: _Optional[int] = ..., settings: _Optional[str] = ..., contents: _Optional[str] = ..., is_hashing: _Optional[bool] = ..., version: _Optional[str] = ..., tools_digest: _Optional[str] = ..., tools_are_stateless: _Optional[bool] = ..., shares_cache: _Optional[bool] = ..., saves_conversations: _Optional[bool] = ..., has_weights_in_ram: _Optional[bool] = ..., personal_servers: _Optional[_Iterable[_Union[PersonalServer, _Mapping]]] = ..., has_untried_urls: _Optional[bool] = ...) -> None: ...

class PersonalServer(_message.Message):
    __slots__ = ("name", "secrets", "oauth")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECRETS_FIELD_NUMBER: _ClassVar[int]
    OAUTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    secrets: _containers.RepeatedScalarFieldContainer[str]
    oauth: OAuthServer
    def __init__(self, name: _Optional[str] = ..., secrets: _Optional[_Iterable[str]] = ..., oauth: _Optional[_Union[OAuthServer, _Mapping]] = ...) -> None: ...

class OAuthServer(_message.Message):
    __slots__ = ("url", "client_id", "client_secret", "scopes")
    URL_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    CLIENT_SECRET_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    url: str
    client_id: str
    client_secret: str
    scopes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, url: _Optional[str] = ..., client_id: _Optional[str] = ..., client_secret: _Optional[str] = ..., scopes: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelCard(_message.Message):
    __slots__ = ("family", "parameter_size", "quantization", "context", "capabilities", "format")
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_SIZE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    family: str
    parameter_size: str
    quantization: str
    context: int
    capabilities: _containers.RepeatedScalarFieldContainer[str]
    format: str
    def __init__(self, family: _Optional[str] = ..., parameter_size: _Optional[str] = ..., quantization: _Optional[str] = ..., context: _Optional[int] = ..., capabilities: _Optional[_Iterable[str]] = ..., format: _Optional[str] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("active", "queued", "requests", "devices", "downloads", "seconds_left")
    class ActiveEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class QueuedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class DownloadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Progress
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...
    class SecondsLeftEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ACTIVE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DOWNLOADS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    active: _containers.ScalarMap[str, int]
    queued: _containers.ScalarMap[str, int]
    requests: int
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    downloads: _containers.MessageMap[str, Progress]
    seconds_left: _containers.ScalarMap[str, float]
    def __init__(self, active: _Optional[_Mapping[str, int]] = ..., queued: _Optional[_Mapping[str, int]] = ..., requests: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., downloads: _Optional[_Mapping[str, Progress]] = ..., seconds_left: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("bytes", "bytes_per_second")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    bytes_per_second: int
    def __init__(self, bytes: _Optional[int] = ..., bytes_per_second: _Optional[int] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("index", "name", "total", "used_by_others", "reserved", "utilization", "error", "occupants")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    USED_BY_OTHERS_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    UTILIZATION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OCCUPANTS_FIELD_NUMBER: _ClassVar[int]
    index: int
    name: str
    total: int
    used_by_others: int
    reserved: int
    utilization: int
    error: str
    occupants: _containers.RepeatedCompositeFieldContainer[Occupant]
    def __init__(self, index: _Optional[int] = ..., name: _Optional[str] = ..., total: _Optional[int] = ..., used_by_others: _Optional[int] = ..., reserved: _Optional[int] = ..., utilization: _Optional[int] = ..., error: _Optional[str] = ..., occupants: _Optional[_Iterable[_Union[Occupant, _Mapping]]] = ...) -> None: ...

class Occupant(_message.Message):
    __slots__ = ("local_id", "reserved", "used")
    LOCAL_ID_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    local_id: str
    reserved: int
    used: int
    def __init__(self, local_id: _Optional[str] = ..., reserved: _Optional[int] = ..., used: _Optional[int] = ...) -> None: ...

class MasterMessage(_message.Message):
    __slots__ = ("welcome", "refusal", "already_joined", "probe", "release", "desired_state", "removed_owners", "ranking")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ALREADY_JOINED_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    DESIRED_STATE_FIELD_NUMBER: _ClassVar[int]
    REMOVED_OWNERS_FIELD_NUMBER: _ClassVar[int]
    RANKING_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    refusal: str
    already_joined: str
    probe: bool
    release: bool
    desired_state: DesiredState
    removed_owners: RemovedOwners
    ranking: RankingSettings
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., refusal: _Optional[str] = ..., already_joined: _Optional[str] = ..., probe: _Optional[bool] = ..., release: _Optional[bool] = ..., desired_state: _Optional[_Union[DesiredState, _Mapping]] = ..., removed_owners: _Optional[_Union[RemovedOwners, _Mapping]] = ..., ranking: _Optional[_Union[RankingSettings, _Mapping]] = ...) -> None: ...

class RankingSettings(_message.Message):
    __slots__ = ("embedding_model", "examples_model", "examples_revision")
    EMBEDDING_MODEL_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_MODEL_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_REVISION_FIELD_NUMBER: _ClassVar[int]
    embedding_model: str
    examples_model: str
    examples_revision: int
    def __init__(self, embedding_model: _Optional[str] = ..., examples_model: _Optional[str] = ..., examples_revision: _Optional[int] = ...) -> None: ...

class RemovedOwners(_message.Message):
    __slots__ = ("owners",)
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    owners: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, owners: _Optional[_Iterable[str]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("session", "master")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    MASTER_FIELD_NUMBER: _ClassVar[int]
    session: str
    master: str
    def __init__(self, session: _Optional[str] = ..., master: _Optional[str] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Frame]
    def __init__(self, frames: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("stream", "request", "reply", "data", "end", "failure", "credit", "cancel", "trailer", "spent")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    TRAILER_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    stream: int
    request: Request
    reply: Reply
    data: bytes
    end: bool
    failure: Failure
    credit: int
    cancel: bool
    trailer: Trailer
    spent: Spent
    def __init__(self, stream: _Optional[int] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., data: _Optional[bytes] = ..., end: _Optional[bool] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., credit: _Optional[int] = ..., cancel: _Optional[bool] = ..., trailer: _Optional[_Union[Trailer, _Mapping]] = ..., spent: _Optional[_Union[Spent, _Mapping]] = ...) -> None: ...

class Spent(_message.Message):
    __slots__ = ("is_known", "prompt_tokens", "completion_tokens", "is_estimate")
    IS_KNOWN_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    is_known: bool
    prompt_tokens: int
    completion_tokens: int
    is_estimate: bool
    def __init__(self, is_known: _Optional[bool] = ..., prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., is_estimate: _Optional[bool] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("request_id", "local_id", "identity", "public_id", "knows_of_update", "caller", "priority", "contents", "evicts_nothing", "infer", "list_tools", "call_tool", "select_tools", "feedback", "mcp", "load", "unload", "read_log", "rescan", "reload", "resolve", "describe", "set_learned", "cancel", "embed", "read_examples", "write_examples", "save_examples")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    LOCAL_ID_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_ID_FIELD_NUMBER: _ClassVar[int]
    KNOWS_OF_UPDATE_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    EVICTS_NOTHING_FIELD_NUMBER: _ClassVar[int]
    INFER_FIELD_NUMBER: _ClassVar[int]
    LIST_TOOLS_FIELD_NUMBER: _ClassVar[int]
    CALL_TOOL_FIELD_NUMBER: _ClassVar[int]
    SELECT_TOOLS_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_FIELD_NUMBER: _ClassVar[int]
    MCP_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_FIELD_NUMBER: _ClassVar[int]
    READ_LOG_FIELD_NUMBER: _ClassVar[int]
    RESCAN_FIELD_NUMBER: _ClassVar[int]
    RELOAD_FIELD_NUMBER: _ClassVar[int]
    RESOLVE_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    SET_LEARNED_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    EMBED_FIELD_NUMBER: _ClassVar[int]
    READ_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    WRITE_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    SAVE_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    local_id: str
    identity: str
    public_id: str
    knows_of_update: bool
    caller: str
    priority: int
    contents: str
    evicts_nothing: bool
    infer: Infer
    list_tools: ListTools
    call_tool: CallTool
    select_tools: RankTools
    feedback: RankTools
    mcp: McpMethod
    load: Load
    unload: Unload
    read_log: ReadLog
    rescan: Rescan
    reload: Reload
    resolve: Resolve
    describe: Describe
    set_learned: SetLearned
    cancel: Cancel
    embed: Embed
    read_examples: ReadExamples
    write_examples: ExampleVersion
    save_examples: ExampleVersion
    def __init__(self, request_id: _Optional[str] = ..., local_id: _Optional[str] = ..., identity: _Optional[str] = ..., public_id: _Optional[str] = ..., knows_of_update: _Optional[bool] = ..., caller: _Optional[str] = ..., priority: _Optional[int] = ..., contents: _Optional[str] = ..., evicts_nothing: _Optional[bool] = ..., infer: _Optional[_Union[Infer, _Mapping]] = ..., list_tools: _Optional[_Union[ListTools, _Mapping]] = ..., call_tool: _Optional[_Union[CallTool, _Mapping]] = ..., select_tools: _Optional[_Union[RankTools, _Mapping]] = ..., feedback: _Optional[_Union[RankTools, _Mapping]] = ..., mcp: _Optional[_Union[McpMethod, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., unload: _Optional[_Union[Unload, _Mapping]] = ..., read_log: _Optional[_Union[ReadLog, _Mapping]] = ..., rescan: _Optional[_Union[Rescan, _Mapping]] = ..., reload: _Optional[_Union[Reload, _Mapping]] = ..., resolve: _Optional[_Union[Resolve, _Mapping]] = ..., describe: _Optional[_Union[Describe, _Mapping]] = ..., set_learned: _Optional[_Union[SetLearned, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., embed: _Optional[_Union[Embed, _Mapping]] = ..., read_examples: _Optional[_Union[ReadExamples, _Mapping]] = ..., write_examples: _Optional[_Union[ExampleVersion, _Mapping]] = ..., save_examples: _Optional[_Union[ExampleVersion, _Mapping]] = ...) -> None: ...

class Embed(_message.Message):
    __slots__ = ("is_question",)
    IS_QUESTION_FIELD_NUMBER: _ClassVar[int]
    is_question: bool
    def __init__(self, is_question: _Optional[bool] = ...) -> None: ...

class ReadExamples(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExampleVersion(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    def __init__(self, version: _Optional[str] = ...) -> None: ...

class Infer(_message.Message):
    __slots__ = ("path", "headers", "content_type", "names_model", "may_ask_for_usage", "is_from_admin", "may_add_running_usage", "may_be_batch", "concurrency", "owner", "prefixes", "unread_tokens")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PATH_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    NAMES_MODEL_FIELD_NUMBER: _ClassVar[int]
    MAY_ASK_FOR_USAGE_FIELD_NUMBER: _ClassVar[int]
    IS_FROM_ADMIN_FIELD_NUMBER: _ClassVar[int]
    MAY_ADD_RUNNING_USAGE_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_BATCH_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    UNREAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    path: str
    headers: _containers.ScalarMap[str, str]
    content_type: str
    names_model: bool
    may_ask_for_usage: bool
    is_from_admin: bool
    may_add_running_usage: bool
    may_be_batch: bool
    concurrency: int
    owner: str
    prefixes: _containers.RepeatedScalarFieldContainer[int]
    unread_tokens: int
    def __init__(self, path: _Optional[str] = ..., headers: _Optional[_Mapping[str, str]] = ..., content_type: _Optional[str] = ..., names_model: _Optional[bool] = ..., may_ask_for_usage: _Optional[bool] = ..., is_from_admin: _Optional[bool] = ..., may_add_running_usage: _Optional[bool] = ..., may_be_batch: _Optional[bool] = ..., concurrency: _Optional[int] = ..., owner: _Optional[str] = ..., prefixes: _Optional[_Iterable[int]] = ..., unread_tokens: _Optional[int] = ...) -> None: ...

class ToolClient(_message.Message):
    __slots__ = ("tool_patterns", "owner", "modern", "search", "always_visible", "wants_progress", "learns", "cancel_id", "group_tool_patterns", "secrets", "access_tokens", "is_second_try")
    class SecretsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class AccessTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOOL_PATTERNS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    MODERN_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    ALWAYS_VISIBLE_FIELD_NUMBER: _ClassVar[int]
    WANTS_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LEARNS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_TOOL_PATTERNS_FIELD_NUMBER: _ClassVar[int]
    SECRETS_FIELD_NUMBER: _ClassVar[int]
    ACCESS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_SECOND_TRY_FIELD_NUMBER: _ClassVar[int]
    tool_patterns: _containers.RepeatedScalarFieldContainer[str]
    owner: str
    modern: bool
    search: bool
    always_visible: _containers.RepeatedScalarFieldContainer[str]
    wants_progress: bool
    learns: bool
    cancel_id: bytes
    group_tool_patterns: _containers.RepeatedCompositeFieldContainer[PatternList]
    secrets: _containers.ScalarMap[str, str]
    access_tokens: _containers.ScalarMap[str, str]
    is_second_try: bool
    def __init__(self, tool_patterns: _Optional[_Iterable[str]] = ..., owner: _Optional[str] = ..., modern: _Optional[bool] = ..., search: _Optional[bool] = ..., always_visible: _Optional[_Iterable[str]] = ..., wants_progress: _Optional[bool] = ..., learns: _Optional[bool] = ..., cancel_id: _Optional[bytes] = ..., group_tool_patterns: _Optional[_Iterable[_Union[PatternList, _Mapping]]] = ..., secrets: _Optional[_Mapping[str, str]] = ..., access_tokens: _Optional[_Mapping[str, str]] = ..., is_second_try: _Optional[bool] = ...) -> None: ...

class PatternList(_message.Message):
    __slots__ = ("patterns",)
    PATTERNS_FIELD_NUMBER: _ClassVar[int]
    patterns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, patterns: _Optional[_Iterable[str]] = ...) -> None: ...

class ListTools(_message.Message):
    __slots__ = ("client",)
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    client: ToolClient
    def __init__(self, client: _Optional[_Union[ToolClient, _Mapping]] = ...) -> None: ...

class CallTool(_message.Message):
    __slots__ = ("client", "headers")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    client: ToolClient
    headers: _containers.ScalarMap[str, str]
    def __init__(self, client: _Optional[_Union[ToolClient, _Mapping]] = ..., headers: _Optional[_Mapping[str, str]] = ...) -> None: ...

class RankTools(_message.Message):
    __slots__ = ("client",)
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    client: ToolClient
    def __init__(self, client: _Optional[_Union[ToolClient, _Mapping]] = ...) -> None: ...

class McpMethod(_message.Message):
    __slots__ = ("client", "method")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    client: ToolClient
    method: str
    def __init__(self, client: _Optional[_Union[ToolClient, _Mapping]] = ..., method: _Optional[str] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("cancel_id",)
    CANCEL_ID_FIELD_NUMBER: _ClassVar[int]
    cancel_id: bytes
    def __init__(self, cancel_id: _Optional[bytes] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Unload(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadLog(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Rescan(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Reload(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Resolve(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Describe(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetLearned(_message.Message):
    __slots__ = ("revision",)
    REVISION_FIELD_NUMBER: _ClassVar[int]
    revision: int
    def __init__(self, revision: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("status", "content_type", "rpc_error", "headers", "queue_seconds", "load_seconds", "running_counts", "model_version")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    RPC_ERROR_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_COUNTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    status: int
    content_type: str
    rpc_error: str
    headers: _containers.ScalarMap[str, str]
    queue_seconds: float
    load_seconds: float
    running_counts: str
    model_version: str
    def __init__(self, status: _Optional[int] = ..., content_type: _Optional[str] = ..., rpc_error: _Optional[str] = ..., headers: _Optional[_Mapping[str, str]] = ..., queue_seconds: _Optional[float] = ..., load_seconds: _Optional[float] = ..., running_counts: _Optional[str] = ..., model_version: _Optional[str] = ...) -> None: ...

class Trailer(_message.Message):
    __slots__ = ("queue_seconds", "load_seconds", "ranking_seconds", "tool", "lessons")
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RANKING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOOL_FIELD_NUMBER: _ClassVar[int]
    LESSONS_FIELD_NUMBER: _ClassVar[int]
    queue_seconds: float
    load_seconds: float
    ranking_seconds: float
    tool: str
    lessons: _containers.RepeatedCompositeFieldContainer[Lesson]
    def __init__(self, queue_seconds: _Optional[float] = ..., load_seconds: _Optional[float] = ..., ranking_seconds: _Optional[float] = ..., tool: _Optional[str] = ..., lessons: _Optional[_Iterable[_Union[Lesson, _Mapping]]] = ...) -> None: ...

class Lack(_message.Message):
    __slots__ = ("server", "was_refused", "scopes", "refused_token")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    WAS_REFUSED_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    REFUSED_TOKEN_FIELD_NUMBER: _ClassVar[int]
    server: PersonalServer
    was_refused: bool
    scopes: _containers.RepeatedScalarFieldContainer[str]
    refused_token: str
    def __init__(self, server: _Optional[_Union[PersonalServer, _Mapping]] = ..., was_refused: _Optional[bool] = ..., scopes: _Optional[_Iterable[str]] = ..., refused_token: _Optional[str] = ...) -> None: ...

class Lesson(_message.Message):
    __slots__ = ("subject", "learned", "rank", "unlearned_rank")
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    LEARNED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    UNLEARNED_RANK_FIELD_NUMBER: _ClassVar[int]
    subject: str
    learned: bytes
    rank: int
    unlearned_rank: int
    def __init__(self, subject: _Optional[str] = ..., learned: _Optional[bytes] = ..., rank: _Optional[int] = ..., unlearned_rank: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "quote", "phase", "blame", "lacks")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    QUOTE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    BLAME_FIELD_NUMBER: _ClassVar[int]
    LACKS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    quote: str
    phase: str
    blame: str
    lacks: _containers.RepeatedCompositeFieldContainer[Lack]
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., quote: _Optional[str] = ..., phase: _Optional[str] = ..., blame: _Optional[str] = ..., lacks: _Optional[_Iterable[_Union[Lack, _Mapping]]] = ...) -> None: ...
