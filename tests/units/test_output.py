"""How a crash is summed up."""

from hostler_mcp.redaction import Redactor
from hostler_node.system.output import Output

CORE = "(EngineCore pid=7) ERROR 01-02 06:20:01 [core.py:1108] "


def tail_of(*lines):
    output = Output(Redactor([]))
    output.splitter().feed("".join(f"{line}\n" for line in lines).encode())
    return output.tail()


def test_the_first_exceptions_are_the_cause_however_much_follows():
    tail = tail_of(
        "WARNING 01-02 06:20:00 [imports.py:3] Traceback (most recent call last):",
        "WARNING 01-02 06:20:00 [imports.py:3] ImportError: an optional kernel",
        f"{CORE}Traceback (most recent call last):",
        f"{CORE}    raise ValueError(",
        f"{CORE}torch.OutOfMemoryError: CUDA out of memory.",
        *["  File x, line 1"] * 300,
        "resource_tracker: There appear to be 1 leaked shared_memory objects",
    )
    assert tail == "torch.OutOfMemoryError: CUDA out of memory."


def test_without_an_exception_its_complaints_and_last_lines_are():
    noise = "UserWarning: resource_tracker: There appear to be 1 leaked shared_memory objects"
    assert tail_of("failed to load", *"abcd", noise) == "failed to load | b | c | d"
