"""What one look at a node's files and declarations has found. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from hostler_common.errors import Problem
from hostler_common.spec.hub import DownloadTarget
from hostler_mcp.definition import Finding
from hostler_node.models.model import EngineModel, Model

TOOLSET_SUFFIX = ".mcp.json"

Outcome = Model | DownloadTarget | list[Problem]


@dataclass
class Scan:
    models: dict[str, Model] = field(default_factory=dict)
    broken: dict[str, list[Problem]] = field(default_factory=dict)
    kept: dict[str, list[Problem]] = field(default_factory=dict)  # broken, but still among `models`
    # These two change with the host, and with no edit to a model.
    missing_programs: dict[str, list[Finding]] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # why, for each file that looks like a model or a toolset
    # Weights that are not whole yet. A name that is among `models` too has its earlier weights there.
    downloads: dict[str, DownloadTarget] = field(default_factory=dict)
    # By a declaration's name and version. A text is why this node does not take it.
    versions: dict[tuple[str, str], Outcome | str] = field(default_factory=dict)
    clashes: set[str] = field(default_factory=set)  # declarations that a file has the name of

    @property
    def engine_models(self) -> dict[str, EngineModel]:
        return {name: model for name, model in self.models.items() if isinstance(model, EngineModel)}

    def findings(self, name: str) -> list[Finding]:
        """Returns the faults in a usable model's tools that show without starting a server."""
        model = self.models[name]
        found = [
            *model.tools.findings,
            *self.missing_programs.get(name, []),
            *missing_toolsets(model, self.models),
        ]
        return [replace(finding, message=model.redactor.text(finding.message)) for finding in found]

    def error(self, name: str) -> str:
        """Returns what is wrong with a model's files, or "" if nothing is."""
        text = "; ".join(map(str, self.broken.get(name) or self.kept.get(name, [])))[:1000]
        return f"{text}; it serves with its last good settings meanwhile" if name in self.kept else text

    def with_problems(self, problems: Mapping[str, list[Problem]], in_use: Mapping[str, Model]) -> "Scan":
        """Returns the scan with these models marked as broken.

        A broken one that is in use stays as it is in `in_use`.
        """
        broken = {**self.broken, **problems, **self.kept}
        kept = {name: broken.pop(name) for name in broken.keys() & in_use.keys()}
        models = {name: model for name, model in self.models.items() if name not in broken}
        return replace(self, models=models | {name: in_use[name] for name in kept}, broken=broken, kept=kept)

    def warnings(self) -> list[str]:
        groups = defaultdict(list)
        for name in sorted([*self.models, *self.broken]):
            groups[name.casefold()].append(name)
        duplicates = (" and ".join(names) for names in groups.values() if len(names) > 1)
        collisions = [f"{names} would collide on a case-insensitive disk; rename one" for names in duplicates]
        return collisions + self.unread


def missing_toolsets(model: Model, models: Mapping[str, Model]) -> Iterator[Finding]:
    for name in model.tools.toolsets:
        if name not in models or not models[name].tools.toolset_digest:
            message = (
                f"this node has no usable {name}{TOOLSET_SUFFIX}; add or fix it (names are case-sensitive)"
            )
            yield Finding(f"toolset {name}", model.keys.get("toolsets", "toolsets"), message)
