"""What is known of a model before it is loaded, for listings and for refusing what cannot work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hostler_common.apis.base import Task


@dataclass(frozen=True)
class ModelCard:
    """What is known of a model. None, zero and empty mean unknown, for which no request is refused."""

    family: str = ""
    format: str = ""  # of its weights
    parameter_size: str = ""
    quantization: str = ""
    info: Mapping[str, Any] = field(default_factory=dict)  # the header's keys
    template: str = ""
    trained_context: int = 0
    context: int = 0  # what it is served with
    takes_tools: bool | None = None
    takes_images: bool | None = None
    thinks: bool | None = None
    capabilities: tuple[str, ...] = ()  # only where the server itself lists them
    serves: Mapping[Task, bool] = field(default_factory=dict)  # The backend decides any other task.
    remedies: Mapping[Task, str] = field(default_factory=dict)  # how its file could add a task
    template_file: Path | None = None
