"""The options of llama.cpp and KoboldCpp, by their names in a `.kcpps`. No I/O."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator

from hostler_common.config.settings import Word
from hostler_common.spec.model_spec import EngineSpec

Spec = TypeVar("Spec", bound=EngineSpec)

_CACHE_TYPES = {"0": "f16", "1": "q8_0", "2": "q4_0", "3": "bf16"}


def _listed(value: object) -> object:
    if isinstance(value, list):
        return [item for item in value if item != ""]
    return [value]


OneOrMany = BeforeValidator(_listed)


class GgufOptions(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    passthrough: dict[str, Any] = {}  # For KoboldCpp, every key of the file that is not Hostler's own.
    gpulayers: int | None = None
    usecpu: bool = False
    usecuda: Annotated[list[str | int], OneOrMany] | None = None
    usevulkan: Annotated[list[int], OneOrMany] | None = None
    device: str = ""
    threads: int = 0
    blasthreads: int = 0
    batchsize: int = 0
    ubatchsize: int = 0
    tensor_split: list[float] | None = None
    maingpu: int = -1
    splitmode: Annotated[Literal["none", "layer", "row", "tensor"], Word] | None = None
    noflashattention: bool | None = None
    flashattention: bool | None = None
    quantkv: str = ""
    usemmap: bool | None = None
    usemlock: bool = False
    usedirectio: bool = False
    lowvram: bool = False
    mmprojcpu: bool = False
    visionmintokens: int = 0
    visionmaxtokens: int = 0
    draftamount: int = 0
    draftgpulayers: int | None = None
    moecpu: int = 0
    overridetensors: str = ""
    noswa: bool | None = None
    useswa: bool | None = None
    embeddingsmaxctx: int = 0
    embeddingsgpu: bool = False

    @field_validator("quantkv", mode="before")
    @classmethod
    def _cache_type(cls, value: object) -> str:
        name = str(value).strip().lower()
        if not re.fullmatch(r"[0-3]|[a-z]+\d\w*", name):
            raise ValueError("must be a cache type such as f16 or q8_0, or a number from 0 to 3")
        return _CACHE_TYPES.get(name, name)


def with_options(spec: Spec, **changes: Any) -> Spec:
    """Returns the spec with some options changed. `args` among them replaces its arguments."""
    args = tuple(changes.pop("args", spec.args))
    return replace(spec, args=args, options=spec.options.model_copy(update=changes))
