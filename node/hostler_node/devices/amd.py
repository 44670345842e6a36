"""AMD's GPUs, through the files of the amdgpu driver. It blocks."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from hostler_common.sizes import GB
from hostler_node.devices.reading import NOT_FOUND, Reading
from hostler_node.devices.visibility import AMD_VARIABLES

# Where its files do not say, a GPU with this little VRAM and so many times as much GTT is integrated.
INTEGRATED_RATIOS = ((4 * GB, 4), (8 * GB, 8))

_UNITS = {"": 1, "KiB": 1024, "MiB": 1024**2}


class Amd:
    """Numbers the cards as ROCm does, since that decides which one HIP_VISIBLE_DEVICES names."""

    variables: Sequence[str] = AMD_VARIABLES
    seconds = 1.0

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        totals = (root / "sys/class/drm").glob("card*/device/mem_info_vram_total")
        # Each folder is named for its PCI address. The numbers of `cardN` follow the order of probing.
        self._by_address = sorted({file.parent.resolve() for file in totals}, key=lambda folder: folder.name)
        self._folders = self._in_kfd_order() or self._by_address
        self._integrated = set(filter(_is_integrated, self._by_address))
        self._has_discrete = not self._integrated.issuperset(self._folders)

    def cards(self) -> list[str]:
        """Leaves out an integrated GPU beside a real card, as a model would crawl on it."""
        left_out = self._integrated if self._has_discrete else ()
        return [str(index) for index, folder in enumerate(self._folders) if folder not in left_out]

    def in_pci_order(self) -> list[str]:
        """Returns the cards in the order in which Vulkan lists them, with an integrated one last."""
        folders = sorted(self._folders, key=lambda folder: (folder in self._integrated, folder.name))
        return [str(self._folders.index(folder)) for folder in folders]

    def _in_kfd_order(self) -> list[Path]:
        """Returns the GPUs that ROCm finds. It skips one whose device file a container has not been given."""
        nodes = (self._root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
        by_address = {each.name: each for each in self._by_address}
        devices, found = self._root / "dev/dri", []
        for node in sorted(nodes, key=lambda folder: (len(folder.name), folder.name)):
            pairs = re.findall(r"^(\w+) (\d+)$", _text(node / "properties"), re.MULTILINE)
            facts = Counter({name: int(value) for name, value in pairs})
            render, location = f"renderD{facts['drm_render_minor']}", facts["location_id"]
            if facts["simd_count"] and ((devices / render).exists() or not devices.exists()):
                address = f"{facts['domain']:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}"
                # A partition of a card has no files of its own, and so stays unmeasured.
                found.append(
                    by_address.get(address) or (self._root / "sys/class/drm" / render / "device").resolve()
                )
        return found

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
        if folder not in self._by_address:
            return Reading("AMD GPU")
        if not total:
            return Reading(error="the driver cannot reach it")
        # ROCm keeps to the VRAM where that is the larger.
        uses_gtt = folder in self._integrated and gtt > total and not self._has_discrete
        pools = ("vram", "gtt") if uses_gtt else ("vram",)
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
            total=total + gtt if uses_gtt else total,
            used=sum(_number(folder / f"mem_info_{pool}_used") or 0 for pool in pools),
            utilization=_number(folder / "gpu_busy_percent"),
            by_process={pid: size for pid, size in by_process.items() if size},
            is_unified=uses_gtt,
        )

    def _clients(self, pid: int) -> list[dict[str, str]]:
        """Returns a process's DRM clients, each once, though several descriptors may lead to one."""
        found = {}
        with suppress(OSError):
            for file in (self._root / f"proc/{pid}/fdinfo").iterdir():
                if fields := dict(re.findall(r"^(drm-[\w-]+):\s*(.*)", _text(file), re.MULTILINE)):
                    found[fields.get("drm-pdev"), fields.get("drm-client-id")] = fields
        return list(found.values())


def _is_integrated(folder: Path) -> bool:
    """The driver shows a northbridge only for an APU, and a memory clock or vendor only for a card."""
    if any(_text(label) == "vddnb" for label in folder.glob("hwmon/hwmon*/in1_label")):
        return True
    if (folder / "mem_info_vram_vendor").exists() or any(folder.glob("hwmon/hwmon*/freq2_input")):
        return False
    vram, gtt = (_number(folder / f"mem_info_{pool}_total") or 0 for pool in ("vram", "gtt"))
    return any(0 < vram <= most and gtt >= ratio * vram for most, ratio in INTEGRATED_RATIOS)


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
