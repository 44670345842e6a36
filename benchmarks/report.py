"""What every benchmark prints: its usage, its hardware, and Markdown tables."""

import argparse
import os
import platform
from pathlib import Path
from statistics import fmean, quantiles


def command_line(description):
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def hardware():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")),
        platform.machine(),
    )
    return f"{os.cpu_count()} cores of {model}, {platform.system()}, Python {platform.python_version()}\n"


def mean_and_p95(values):
    return fmean(values), quantiles(values, n=20, method="inclusive")[-1]


def against(ratio, target):
    """`target` is the highest ratio that meets it."""
    return f"{ratio:.3g} ({target:g}: {'met' if ratio <= target else 'missed'})"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
