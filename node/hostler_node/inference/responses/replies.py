"""Writes a reply as the Responses API has it. No I/O."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.apis.base import named_event
from hostler_node.inference.chat.reply import Block, Ending
from hostler_node.inference.openai_reply import Counts, Logprob
from hostler_node.inference.responses.tools import INPUT, Callee

Item = dict[str, Any]

_encode = msgspec.json.Encoder().encode
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {"text": "msg", "thinking": "rs", "call": "fc"}


class ResponseWriter:
    keepalive = b": keepalive\n\n"

    def __init__(
        self,
        reply_id: str,
        repeated: Mapping[str, Any],
        callees: Mapping[str, Callee],
        *,
        summarizes: bool,
        top_logprobs: int,
    ) -> None:
        """`repeated` stands in every response object. With `summarizes`, thinking is given as its summary."""
        self.reply_id = reply_id
        self._repeated = repeated
        self._callees = callees
        self._summarizes = summarizes
        self._top_logprobs = top_logprobs
        self._output: list[Item] = []
        self._number = -1
        # These three are about the open block.
        self._callee = Callee("function", "")
        self._place: dict[str, Any] = {}  # The members by which its events name it.
        self._subject = ""  # The part of its events' names before `.delta`.

    def start(self, counts: Counts) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def open(self, block: Block) -> bytes:
        digest = hashlib.sha256(f"{self.reply_id} item {block.index}".encode()).hexdigest()[:32]
        self._place = {"item_id": f"{_ID_PREFIXES[block.kind]}_{digest}", "output_index": block.index}
        if block.kind == "call":
            self._callee, self._subject = self._callee_named(block.name), "function_call_arguments"
        elif block.kind == "thinking" and self._summarizes:
            self._place["summary_index"], self._subject = 0, "reasoning_summary_text"
        else:
            self._place["content_index"] = 0
            self._subject = "output_text" if block.kind == "text" else "reasoning_text"
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, None))
        return added + self._part_event(block, "added", "")

    def add(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> bytes:
        if block.kind == "text":
            return self._event(
                "output_text.delta", **self._place, delta=text, logprobs=self._logprobs(logprobs)
            )
        if block.kind == "call" and self._callee.kind != "function":  # It is known only once it is whole.
            return b""
        return self._event(f"{self._subject}.delta", **self._place, delta=text)

    def close(self, block: Block) -> bytes:
        text, place = block.text, self._place
        self._output.append(item := self._item(block, text))
        if block.kind != "call":
            logprobs = {"logprobs": self._logprobs(block.logprobs)} if block.kind == "text" else {}
            done = self._event(f"{self._subject}.done", **place, text=text, **logprobs)
        elif self._callee.kind == "function":
            done = self._event(f"{self._subject}.done", **place, name=item["name"], arguments=text)
        elif self._callee.kind == "custom":
            done = self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            done += self._event("custom_tool_call_input.done", **place, input=item["input"])
        else:
            done = b""
        done += self._part_event(block, "done", text)
        return done + self._event("output_item.done", output_index=block.index, item=item)

    def end(self, ending: Ending) -> bytes:
        response = self._finished(ending)
        return self._event(response["status"], response=response)

    def whole(self, ending: Ending) -> bytes:
        return _encode(self._finished(ending))

    def _event(self, kind: str, **members: Any) -> bytes:
        self._number += 1
        return named_event({"type": f"response.{kind}", **members, "sequence_number": self._number})

    def _part_event(self, block: Block, stage: str, text: str) -> bytes:
        if block.kind == "call":
            return b""
        subject = "reasoning_summary_part" if "summary_index" in self._place else "content_part"
        return self._event(f"{subject}.{stage}", **self._place, part=self._part(block, text))

    def _part(self, block: Block, text: str) -> Item:
        if block.kind == "thinking":
            return {"type": "summary_text" if self._summarizes else "reasoning_text", "text": text}
        logprobs = self._logprobs(block.logprobs) if text else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, text: str | None) -> Item:
        """`text` is None while the item is in progress."""
        status = "in_progress" if text is None else "incomplete" if block.is_cut_short else "completed"
        item: Item = {"id": self._place["item_id"], "status": status}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | _call(self._callee, text or "")
        parts = [] if text is None else [self._part(block, text)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        return (
            item
            | {"type": "reasoning", "summary": []}
            | {"summary" if self._summarizes else "content": parts}
        )

    def _callee_named(self, name: str) -> Callee:
        """Models sometimes leave the namespace out of a name."""
        if callee := self._callees.get(name):
            return callee
        namesakes = [each for each in self._callees.values() if each.name == name]
        return namesakes[0] if len(namesakes) == 1 else Callee("function", name)

    def _logprobs(self, given: Sequence[Logprob]) -> list[Item]:
        def entry(each: Logprob) -> Item:
            return {"token": each.token, "logprob": each.logprob, "bytes": each.bytes or []}

        return [
            entry(each) | {"top_logprobs": list(map(entry, (each.top_logprobs or [])[: self._top_logprobs]))}
            for each in given
        ]

    def _response(self, status: str, **members: Any) -> Item:
        head = {"id": self.reply_id, "object": "response", "status": status, "error": None}
        return {
            **head,
            "incomplete_details": None,
            **self._repeated,
            "output": self._output,
            "usage": None,
            **members,
        }

    def _finished(self, ending: Ending) -> Item:
        counts, cause = ending.counts, _INCOMPLETE.get(ending.reason)
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.completion,
        }
        if cause:
            return self._response("incomplete", incomplete_details={"reason": cause}, usage=usage)
        return self._response("completed", usage=usage)


def _call(callee: Callee, arguments: str) -> Item:
    named = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
    if callee.kind == "function":
        return {"type": "function_call", **named, "arguments": arguments}
    members: dict[str, msgspec.Raw] = {}
    with suppress(ValueError, RecursionError):  # The client then refuses the call, and the model is told.
        members = exact_json.members(arguments)
    if callee.kind == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": members}
    is_text = exact_json.first_byte(members.get(INPUT)) == b'"'
    return {"type": "custom_tool_call", **named, "input": members[INPUT] if is_text else arguments}
