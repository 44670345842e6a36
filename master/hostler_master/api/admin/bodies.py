"""What the bodies of the admin routes have in common."""

from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, WithJsonSchema

from hostler_common.config.values import parse_duration

T = TypeVar("T")

MAX_DURATION_DAYS = 36_500


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Done(BaseModel):
    ok: bool = True
    node_id: str | None = None
    handed_to: str | None = Field(
        default=None, description="The model that took over a forgotten ID, by its former ID"
    )


class Listing(BaseModel, Generic[T]):
    object: Literal["list"] = "list"
    data: list[T]


def seconds_in(value: object) -> float:
    seconds = parse_duration(value)
    if seconds > MAX_DURATION_DAYS * 86_400:
        raise ValueError(f"must be at most {MAX_DURATION_DAYS} days")
    return seconds


def _items(value: object) -> object:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        return value
    return list(dict.fromkeys(item.strip() for part in parts for item in part.split(",") if item.strip()))


AS_TEXT = WithJsonSchema({"type": "string", "examples": ["90d"]})
Duration = Annotated[float, PlainValidator(seconds_in), AS_TEXT]
Name = Annotated[str, Field(max_length=300, pattern=r"^[^\x00]*$")]
CommaList = BeforeValidator(_items)  # ["a", "b"], "a,b" and ["a, b"] are the same
CursorList = Annotated[list[Annotated[str, Field(max_length=32)]], Field(max_length=16), CommaList]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
