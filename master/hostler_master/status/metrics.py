"""Prometheus metrics. A label's value comes from the cluster or from an admin, never from a client."""

import io
from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import attrgetter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from hostler_master.accounts.caller import Caller
from hostler_master.routing.record import RequestRecord
from hostler_master.status.rows import DeviceRow, NodeRow, ReplicaRow

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_RANKING_SECONDS = (0.001, *_SECONDS[:8])
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_PLACE = ["model", "node"]
_REPLICA_METRICS = [  # The last column is the field of a replica's row.
    ("leases", "Requests that this master has on a replica", "leases"),
    ("queue_depth", "Requests waiting on a node", "queued"),
    ("model_loaded", "1 while a replica is loaded", "loaded"),
    ("loads_total", "Backend starts", "loads"),
    ("evictions_total", "Unloads to make room", "evictions"),
]
_DEVICE_GAUGES: list[tuple[str, str, Callable[[DeviceRow], float | None]]] = [
    ("up", "1 while models can be placed on a device", lambda device: not device.error),
    ("memory_total_bytes", "A device's memory", lambda device: device.total),
    ("memory_others_bytes", "Used by other programs", lambda device: device.used_by_others),
    ("memory_reserved_bytes", "Reserved for the node's models", lambda device: device.reserved),
    ("utilization_ratio", "How busy it is", lambda device: device.utilization and device.utilization / 100),
]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        by_operation = [*_PLACE, "operation"]
        counter = partial(Counter, namespace="hostler", registry=registry)
        histogram = partial(Histogram, namespace="hostler", registry=registry, buckets=_SECONDS)
        self._families: dict[str, Any] = {
            "requests": counter("requests", "Requests", [*by_operation, "status"]),
            "errors": counter("errors", "Requests that ended in an error", [*_PLACE, "code"]),
            "tool_calls": counter("tool_calls", "Tool calls", [*_PLACE, "outcome"]),
            "tokens": counter("tokens", "Tokens", [*_PLACE, "key", "kind"]),
            "latency": histogram("request_seconds", "Time to a reply's end", by_operation),
            "first_token": histogram("first_token_seconds", "Time to a stream's first event", _PLACE),
            "ranking": histogram("ranking_seconds", "Time to rank tools", _PLACE, buckets=_RANKING_SECONDS),
        }
        # `labels()` takes a lock and builds a tuple of strings on every call.
        self._series = cache(lambda family, *labels: self._families[family].labels(*labels))

    def observe(self, record: RequestRecord) -> None:
        model, node, operation = record.model, record.node, record.operation
        self._series("requests", model, node, operation, record.status).inc()
        self._series("latency", model, node, operation).observe(record.seconds)
        if record.error:
            self._series("errors", model, node, record.error).inc()
        if operation == "call_tool":
            outcome = "failed" if record.error or record.status != 200 else "answered"
            self._series("tool_calls", model, node, outcome).inc()
        if record.prompt_tokens or record.completion_tokens:
            self._series("tokens", model, node, record.caller, "prompt").inc(record.prompt_tokens)
            self._series("tokens", model, node, record.caller, "completion").inc(record.completion_tokens)
        if record.first_token_seconds is not None:
            self._series("first_token", model, node).observe(record.first_token_seconds)
        for attempt in record.attempts:
            if attempt.ranking_seconds is not None:
                self._series("ranking", model, attempt.node).observe(attempt.ranking_seconds)

    def drop_node(self, node_id: str) -> None:
        for family in self._families.values():
            family.remove_by_labels({"node": node_id})
        self._series.cache_clear()

    def render(
        self, caller: Caller, replicas: Iterable[ReplicaRow], nodes: Iterable[NodeRow], store_is_up: bool
    ) -> bytes:
        """Renders the metrics. It is safe to call from a thread."""
        counted = _Visible(self._registry, caller) if caller.models else self._registry
        text = io.BytesIO()
        text.write(generate_latest(counted))
        _write_state(text, replicas, nodes, store_is_up)
        return text.getvalue()


class _Visible(Collector):
    def __init__(self, registry: CollectorRegistry, caller: Caller) -> None:
        self._registry = registry
        self._caller = caller

    def collect(self) -> Iterable[Metric]:
        for family in self._registry.collect():
            family.samples = [
                sample
                for sample in family.samples
                if not (model := sample.labels.get("model")) or self._caller.sees(model)
            ]
            yield family


def _write_state(
    text: io.BytesIO, replicas: Iterable[ReplicaRow], nodes: Iterable[NodeRow], store_is_up: bool
) -> None:
    """Writes the lines itself. A large cluster has 100,000, and the library takes seconds for so many."""

    def write(name: str, description: str, samples: Iterable[tuple[str, float | None]]) -> None:
        name, kind = f"hostler_{name}", "counter" if name.endswith("_total") else "gauge"
        text.write(f"# HELP {name} {description}\n# TYPE {name} {kind}\n".encode())
        text.writelines(
            f"{name}{labels} {float(value)}\n".encode() for labels, value in samples if value is not None
        )

    figures_of = attrgetter(*(field for _, _, field in _REPLICA_METRICS))
    placed = [
        (_labels(model=row.public_id, node=row.node_id), figures_of(row))
        for row in replicas
        if row.public_id and row.node_id and row.state != "down"
    ]
    for column, (name, description, _) in enumerate(_REPLICA_METRICS):
        write(name, description, ((labels, figures[column]) for labels, figures in placed))
    nodes = list(nodes)
    up = ((_labels(node=node.node_id), node.available) for node in nodes)
    write("node_up", "1 while a node takes requests", up)
    devices = [
        (
            _labels(gpu="all" if each.index is None else str(each.index), name=each.name, node=node.node_id),
            each,
        )
        for node in nodes
        for each in node.devices
    ]
    for name, description, value_of in _DEVICE_GAUGES:
        write(f"gpu_{name}", description, ((labels, value_of(device)) for labels, device in devices))
    write("store_up", "1 while the store answers", [("", store_is_up)])


def _labels(**values: str) -> str:
    return "{" + ",".join([f'{name}="{value.translate(_ESCAPES)}"' for name, value in values.items()]) + "}"
