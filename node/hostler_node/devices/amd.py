"""AMD's GPUs, through the files of the amdgpu driver. It blocks."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from hostler_node.devices.reading import NOT_FOUND, Reading
from hostler_node.devices.visibility import AMD_VARIABLES

INTEGRATED_GTT_RATIO = 4
INTEGRATED_VRAM_BYTES = 4 * 1024**3

_UNITS = {"": 1, "KiB": 1024, "MiB": 1024**2}


class Amd:
    variables: Sequence[str] = AMD_VARIABLES
    seconds = 1.0

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        totals = (root / "sys/class/drm").glob("card*/device/mem_info_vram_total")
        # Each folder is named for its PCI address. The numbers of `cardN` follow the order of probing.
        self._folders = sorted({file.parent.resolve() for file in totals}, key=lambda folder: folder.name)

    def cards(self) -> list[str]:
        return [str(index) for index in range(len(self._folders))]

    def read(self, cards: Sequence[str], pids: Collection[int]) -> list[Reading]:
        clients = {pid: self._clients(pid) for pid in pids}
        return [self._read(card, clients) for card in cards]

    def _read(self, card: str, clients: dict[int, list[dict[str, str]]]) -> Reading:
        if not card.isdecimal():
            return Reading("AMD GPU")  # ROCm also takes a UUID
        if int(card) >= len(self._folders):
            return NOT_FOUND
        folder = self._folders[int(card)]
        total, gtt = _number(folder / "mem_info_vram_total"), _number(folder / "mem_info_gtt_total") or 0
        if not total:
            return Reading(error="the driver cannot reach it")
        is_integrated = total <= INTEGRATED_VRAM_BYTES and gtt >= INTEGRATED_GTT_RATIO * total
        pools = ("vram", "gtt") if is_integrated else ("vram",)
        by_process = {
            pid: sum(
                _size(client.get(f"drm-memory-{pool}", ""))
                for client in its_clients
                if client.get("drm-pdev") == folder.name
                for pool in pools
            )
            for pid, its_clients in clients.items()
        }
        return Reading(
            name=_text(folder / "product_name") or "AMD GPU",
            total=total + gtt if is_integrated else total,
            used=sum(_number(folder / f"mem_info_{pool}_used") or 0 for pool in pools),
            utilization=_number(folder / "gpu_busy_percent"),
            by_process={pid: size for pid, size in by_process.items() if size},
        )

    def _clients(self, pid: int) -> list[dict[str, str]]:
        """Returns a process's DRM clients, each once, though several descriptors may lead to one."""
        found = {}
        with suppress(OSError):
            for file in (self._root / f"proc/{pid}/fdinfo").iterdir():
                if fields := dict(re.findall(r"^(drm-[\w-]+):\s*(.*)", _text(file), re.MULTILINE)):
                    found[fields.get("drm-pdev"), fields.get("drm-client-id")] = fields
        return list(found.values())


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(file: Path) -> int | None:
    text = _text(file)
    return int(text) if text.isdecimal() else None


def _size(text: str) -> int:
    number, _, unit = text.partition(" ")
    return int(number) * _UNITS.get(unit, 0) if number.isdecimal() else 0
