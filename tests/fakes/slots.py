"""llama-server's slots, as its source has them, in which each cached token is a word.

Each word is cached with the request's `user` and the weights that read it, and a request with `recall` is
told what it reused. As the real one, it restores a file from any weights. The behaviour `slot_fault` may be
"ignores_restores", "disk_full", "cuts_files" or "slow_disk", which waits at the gate `disk`.
"""

import json
import os
import threading
from contextlib import contextmanager

from backend import flag, stage

_changed = threading.Condition()
_cached = [[] for _ in range(stage.behaviour.get("total_slots") or 1)]
_busy = set()
_weights = os.path.realpath(flag("--model") or "")
_weights += f" {os.stat(_weights).st_mtime_ns}" if os.path.exists(_weights) else ""


@contextmanager
def _holding(number):
    with _changed:
        _changed.wait_for(lambda: number not in _busy)
        _busy.add(number)
    try:
        yield _cached[number]
    finally:
        with _changed:
            _busy.remove(number)
            _changed.notify_all()


def _shared(cached, words):
    pairs = enumerate(zip(cached, words, strict=False))
    return next((place for place, (token, word) in pairs if token[0] != word), min(len(cached), len(words)))


@contextmanager
def running(body):
    """Yields what the request has reused. Without `id_slot`, it gets the best match."""
    words = json.dumps(body.get("messages") or body.get("prompt")).rstrip("]").split()
    best = max(range(len(_cached)), key=lambda n: (n not in _busy, _shared(_cached[n], words)))
    with _holding(body.get("id_slot", best) % len(_cached)) as cached:
        count = _shared(cached, words[:-1]) if body.get("cache_prompt", True) else 0
        cached[count:] = [[word, body.get("user"), _weights] for word in words[count:]]
        yield {
            "cached": count,
            "read": len(words) - count,
            "users": sorted({str(token[1]) for token in cached[:count]}),
            "has_other_weights": any(token[2] != _weights for token in cached),
        }


def act(number, action, filename):
    """Returns the status and the body."""
    if not (folder := flag("--slot-save-path")):
        return 501, {"error": {"message": "This server does not support slots action"}}
    path, fault = os.path.join(folder, filename), stage.behaviour.get("slot_fault")
    stage.record("slot", action=action, slot=number)
    with _holding(number % len(_cached)) as cached:
        if action == "erase":
            cached.clear()
            return 200, {"id_slot": number}
        if action == "save":
            if fault == "slow_disk":
                stage.wait("disk")
            data = json.dumps(cached).encode()
            with open(path, "wb") as file:
                file.write(data[: len(data) // 2] if fault in ("disk_full", "cuts_files") else data)
            if fault == "disk_full":
                return 500, {"error": {"message": "Unable to save slot"}}
            return 200, {"n_saved": len(cached), "n_written": len(data), "timings": {"save_ms": 1}}
        try:
            with open(path, "rb") as file:
                saved = json.load(file)
        except (OSError, ValueError):
            cached.clear()
            return 400, {"error": {"message": "Unable to restore slot: invalid slot save file"}}
        if fault != "ignores_restores":
            cached[:] = saved
        return 200, {"n_restored": len(saved)}
