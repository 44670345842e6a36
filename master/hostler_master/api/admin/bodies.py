"""What the bodies of the admin routes have in common."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, WithJsonSchema

from hostler_common.config.validation import problems_from
from hostler_common.config.values import CommaList, parse_duration
from hostler_common.errors import BadRequest

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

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


def checked(shape: type[M], values: Mapping[str, object]) -> M:
    """Validates what a route has put together from a body. Raises BadRequest."""
    try:
        return shape.model_validate(values)
    except ValidationError as error:
        raise BadRequest("; ".join(map(str, problems_from(error, "")))) from None


def moment(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(int(seconds), UTC) if seconds else None


AS_TEXT = WithJsonSchema({"type": "string", "examples": ["90d"]})
Duration = Annotated[float, PlainValidator(seconds_in), AS_TEXT]
Name = Annotated[str, Field(max_length=300, pattern=r"^[^\x00]*$")]
CursorList = Annotated[list[Annotated[str, Field(max_length=32)]], Field(max_length=16), CommaList]
