"""Decides which card each index of `backend.gpus` is, and the variables that show a process only those.

A node may inherit a set of devices, as Slurm gives one. Indexes that name devices of that set mean them.
Where none does, they count within the set. No process is shown a device outside it. No I/O.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
VULKAN = "GGML_VK_VISIBLE_DEVICES"
ONEAPI = "ONEAPI_DEVICE_SELECTOR"
VARIABLES = (CUDA, HIP, ROCR, VULKAN, ONEAPI)
AMD_VARIABLES = (HIP, CUDA, ROCR)


@dataclass
class Visibility:
    gpus: Sequence[int]
    environ: Mapping[str, str]
    variables: Sequence[str] = VARIABLES  # those that this host's kind of GPU obeys, the strongest first
    uuids: Sequence[str] = ()  # by index
    vulkan_indexes: Mapping[int, int] = field(default_factory=dict)  # where they differ from ours

    @property
    def limited_by(self) -> str:
        """The variable that holds the inherited set, if there is one."""
        return next((name for name in self.variables if self._entries(name) is not None), "")

    def inherited_cards(self) -> list[str] | None:
        if (entries := self._entries(self.limited_by)) is None:
            return None
        cards = list(map(self._card, entries))
        if self.limited_by != ROCR and ROCR in self.variables and (outer := self._entries(ROCR)):
            # HIP counts within what ROCr has left it.
            return [
                outer[int(card)] if card.isdecimal() and int(card) < len(outer) else card for card in cards
            ]
        return cards

    def position(self, gpu: int) -> int | None:
        """Returns a GPU's place among the devices that the node sees, or None if it is not among them."""
        cards = self.inherited_cards()
        return gpu if cards is None else self._position_among(cards, gpu)

    def card(self, gpu: int) -> str:
        """Returns the driver's name for a GPU that has a position."""
        cards, position = self.inherited_cards(), self.position(gpu)
        return str(gpu) if cards is None or position is None else cards[position]

    def environment(self, gpus: Sequence[int]) -> dict[str, str]:
        # ROCR_VISIBLE_DEVICES stays as it is: HIP would apply both filters, one after the other.
        shown = {name: [e for gpu in gpus if (e := self._entry(name, gpu))] for name in (CUDA, HIP, VULKAN)}
        changes = {name: ",".join(entries) for name, entries in shown.items()}
        inherited_order = self.environ.get("CUDA_DEVICE_ORDER") if CUDA in self.environ else None
        changes["CUDA_DEVICE_ORDER"] = inherited_order or "PCI_BUS_ID"  # the order of nvidia-smi
        if numbers := [entry for gpu in gpus if (entry := self._entry(ONEAPI, gpu)).isdecimal()]:
            selector = self.environ.get(ONEAPI, "")
            backend = re.match(r"\s*(\w+):", selector)
            kept_out = [term for term in selector.split(";") if term.strip().startswith("!")]
            changes[ONEAPI] = ";".join(
                [f"{backend[1] if backend else 'level_zero'}:{','.join(numbers)}", *kept_out]
            )
        return changes

    def _entry(self, name: str, gpu: int) -> str:
        """Returns a GPU's entry in one variable, or "" if the inherited value lacks that GPU."""
        if name in (CUDA, HIP) and name not in self.environ:
            # HIP obeys either, and vLLM refuses two that differ.
            name = self.limited_by if self.limited_by in (CUDA, HIP) else name
        if (entries := self._entries(name)) is not None:
            is_ours = name == self.limited_by
            position = (
                self.position(gpu) if is_ours else self._position_among(list(map(self._card, entries)), gpu)
            )
            return "" if position is None else entries[position]
        if name in (CUDA, HIP) and self.limited_by == ROCR:
            return str(self.position(gpu))
        card = self.card(gpu)
        if name == VULKAN and not card.isdecimal():
            return ""  # it takes no UUID
        return str(self.vulkan_indexes.get(gpu, card)) if name == VULKAN else card

    def _position_among(self, cards: Sequence[str], gpu: int) -> int | None:
        if any(str(index) in cards for index in self.gpus):
            return cards.index(str(gpu)) if str(gpu) in cards else None
        return gpu if gpu < len(cards) else None

    def _card(self, entry: str) -> str:
        """Finds the card that a variable's entry names. CUDA takes any unique beginning of a UUID."""
        named = (str(index) for index, uuid in enumerate(self.uuids) if uuid.startswith(entry))
        return next(named, entry) if entry.startswith("GPU-") else entry

    def _entries(self, name: str) -> list[str] | None:
        if (value := self.environ.get(name)) is None:
            return None
        if name == ONEAPI:  # such as level_zero:0,1 or opencl:2;opencl:3, while level_zero:gpu limits nothing
            terms = [term.partition(":")[2] for term in value.split(";") if not term.strip().startswith("!")]
            numbers = re.findall(r"[^\s,]+", ",".join(terms))
            return numbers if numbers and all(map(str.isdecimal, numbers)) else None
        entries = re.findall(r"[^\s,]+", value)
        # A runtime ignores an entry that is no device, such as -1, and all that follow it.
        valid = [re.fullmatch(r"\d+|(GPU|MIG)-.+", entry) is not None for entry in entries]
        return None if entries == ["all"] else entries[: [*valid, False].index(False)]
