"""Holds the example requests of the tools that this node ranks, and has the missing ones written."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import inf

import msgspec

from hostler_common.backoff import Backoff
from hostler_common.config.settings import Ranking
from hostler_common.errors import RequestError
from hostler_common.rpc.examples import MAX_TOOL_NAME, MAX_TOOLS, StoredExamples, ToolVersions
from hostler_common.rpc.route_pb2 import ReadExamples, Request
from hostler_common.tasks import Changes, in_thread_if_large
from hostler_node.tools.selection.example_writer import ExampleWriter
from hostler_node.tools.tool_list import ToolList
from hostler_node.wire.master_calls import MasterCalls
from mcp_tool_router.example_prompt import tool_text, version_of

STEP_SECONDS = 60  # New examples change the tools that a question gets, and so spoil its prompt cache.
RECHECK_SECONDS = 3  # after a failed read, and while another node writes
TICK_SECONDS = 1
DAY_SECONDS = 86_400
VERSIONS_A_DAY = 3  # A description that changes with every listing must not keep the model busy.
WRITE_BACKOFF = Backoff(0.5, 30)


@dataclass(frozen=True, eq=False)
class ExampleSet:
    """One toolset's or model's examples. Any change makes a new one."""

    by_tool: Mapping[str, Sequence[str]]


@dataclass
class SubjectExamples:
    """What a node knows of one subject's examples, and which it is to have written. No I/O."""

    tools: ToolList
    examples: ExampleSet = field(default_factory=lambda: ExampleSet({}))
    versions: dict[str, str] = field(default_factory=dict)  # of the tools, as the examples know them
    missing: dict[str, None] = field(default_factory=dict)  # the tools to write for, in order
    read_as: object = None  # the tools, the model and the revision at the last read
    read_due: float = 0
    has_written: bool = False  # since the last read
    _asked_today: dict[str, set[str]] = field(default_factory=dict)  # versions, by tool
    _day_ends: float = 0

    def take(self, versions: Mapping[str, str], stored: Mapping[str, Sequence[str]]) -> None:
        """Takes the store's examples. A changed tool keeps its earlier ones until it has new ones."""
        self.missing = dict.fromkeys(name for name in versions if name not in stored)
        earlier = self.examples.by_tool
        kept = [name for name in self.missing if name in earlier and self.versions[name] != versions[name]]
        self.versions = {**versions, **{name: self.versions[name] for name in kept}}
        examples = {name: each for name, each in stored.items() if each}
        examples |= {name: earlier[name] for name in kept}
        if examples != earlier:
            self.examples = ExampleSet(examples)

    def may_ask(self, tool: str, text: str, now: float) -> bool:
        if now >= self._day_ends:
            self._asked_today, self._day_ends = {}, now + DAY_SECONDS
        if tool not in self._asked_today and len(self._asked_today) >= MAX_TOOLS:
            return False
        asked = self._asked_today.setdefault(tool, set())
        if len(asked) < VERSIONS_A_DAY:
            asked.add(version_of(text))
        return version_of(text) in asked


class ToolExamples:
    """Owns each subject's examples. A subject is the toolset or model whose file names a tool's server.

    The store has the last word: what is written here is used only once it has been read back.
    """

    def __init__(
        self, options: Ranking, masters: MasterCalls, changes: Changes, on_change: Callable[[], None]
    ) -> None:
        """`changes` follows the masters and the options, and `on_change` must notify it."""
        self._options = options
        self._masters = masters
        self._changes = changes
        self._on_change = on_change
        self._writer = ExampleWriter(masters)
        self._subjects: dict[str, SubjectExamples] = {}
        self._errors: dict[str, str] = {}

    @property
    def model(self) -> str:
        return self._masters.ranking.examples_model or self._options.examples_model

    @property
    def error(self) -> str:
        reading = self._errors.get("read", "") if self._subjects else ""
        return reading or (self._errors.get("write", "") if self._unwritten() else "")

    def of(self, subjects: Collection[str]) -> tuple[ExampleSet, ...]:
        known = (self._subjects[name].examples for name in subjects if name in self._subjects)
        return tuple(examples for examples in known if examples.by_tool)

    def follow(self, lists: Mapping[str, ToolList]) -> None:
        """Takes the known tools of each subject."""
        self._subjects = {
            name: self._subjects.get(name) or SubjectExamples(tools) for name, tools in lists.items()
        }
        for name, tools in lists.items():
            self._subjects[name].tools = tools
        self._changes.notify()

    async def keep_reading(self) -> None:
        while True:
            await self._changes.wait_until(lambda: self._subjects)
            await self._changes.wait_until(self._unread, TICK_SECONDS)
            errors = [await self._read(name, subject) for name, subject in self._unread().items()]
            if errors:
                self._report("read", next(filter(None, errors), ""))

    async def keep_writing(self) -> None:
        """Writes for one tool at a time. The subjects take turns."""
        failures = 0
        while True:
            await self._changes.wait_until(self._unwritten)
            try:
                for subject in self._unwritten():
                    await self._write_next(subject)
            except RequestError as error:
                failures += 1
                self._report("write", f"no examples are written: ranking.examples_model: {error}")
                await self._pause(WRITE_BACKOFF.delay(failures))
            else:
                failures = 0
                self._report("write", "")
                # A tool that is passed over takes no wait, and there may be thousands.
                await asyncio.sleep(0)

    async def _pause(self, seconds: float) -> None:
        model = self.model
        await self._changes.wait_until(lambda: self.model != model, seconds)
        if self.model != model:
            self._report("write", "")

    def _inputs_of(self, subject: SubjectExamples) -> object:
        return subject.tools, self.model, self._masters.ranking.examples_revision

    def _unread(self) -> dict[str, SubjectExamples]:
        now = time.monotonic()
        return {
            name: subject
            for name, subject in self._subjects.items()
            if self._masters.is_joined
            and (subject.read_as != self._inputs_of(subject) or subject.read_due <= now)
        }

    def _unwritten(self) -> list[SubjectExamples]:
        return [subject for subject in self._subjects.values() if subject.missing and self._masters.is_joined]

    async def _read(self, name: str, subject: SubjectExamples) -> str:
        """Returns the error, if there is one."""
        subject.read_as, subject.read_due = self._inputs_of(subject), time.monotonic() + DAY_SECONDS
        subject.has_written, tools = False, subject.tools
        versions = await asyncio.to_thread(_versions_of, tools)
        request = Request(local_id=name, public_id=self.model, read_examples=ReadExamples())
        try:
            _, data = await self._masters.call(request, msgspec.json.encode(ToolVersions(versions)))
        except RequestError as error:
            subject.read_due = time.monotonic() + RECHECK_SECONDS
            return f"cannot read the examples of {name}: {error}"
        stored = await in_thread_if_large(partial(msgspec.json.decode, data, type=StoredExamples), len(data))
        subject.take(versions, stored.examples)
        self._on_change()
        return ""

    async def _write_next(self, subject: SubjectExamples) -> None:
        if not subject.missing:
            return
        # If it fails, the tool goes to the back of the line, so that it cannot hold up the others.
        name = next(iter(subject.missing))
        subject.missing[name] = subject.missing.pop(name)
        pause, now = inf, time.monotonic()
        if (tool := subject.tools.tools.get(name)) and subject.may_ask(name, text := tool_text(tool), now):
            subject.has_written |= await self._writer.write(text, self.model)
            pause = STEP_SECONDS if subject.has_written else RECHECK_SECONDS
        subject.missing.pop(name, None)
        if subject.has_written and not subject.missing:
            pause = 0
        subject.read_due = min(subject.read_due, time.monotonic() + pause)
        self._changes.notify()

    def _report(self, task: str, error: str) -> None:
        if self._errors.get(task, "") != error:
            self._errors[task] = error
            self._on_change()


def _versions_of(tools: ToolList) -> dict[str, str]:
    storable = (name for name in tools.tools if len(name) <= MAX_TOOL_NAME and name.isprintable())
    return {name: version_of(tool_text(tools.tools[name])) for name in islice(storable, MAX_TOOLS)}
