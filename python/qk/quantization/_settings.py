"""What specs and configs share: a pydantic base with helpful errors, and the ways to spell a number."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from qk._text import look_up, suggestion

_Self = TypeVar("_Self", bound="Settings")


def as_number(value: Any) -> Any:
    """Reads `"150"`, `"2e3"` and YAML's `".inf"`. Pydantic judges whatever else comes."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {value}")
    if not isinstance(value, str):
        return value
    for parse in (int, float):
        try:
            return parse(re.sub(r"\.(?=inf)", "", value.lower()))
        except ValueError:
            continue
    raise ValueError(f"expected a number, not {value!r}")


def _none_if_infinite(value: Any) -> Any:
    value = as_number(value)
    return None if value == math.inf else value


Integer = Annotated[int, BeforeValidator(as_number)]
IntegerOrNever = Annotated[int | None, BeforeValidator(_none_if_infinite)]


def key_error(key: object, message: str) -> PydanticCustomError:
    """An error about one key of a mapping. It carries the key, so that a file's line can be found."""
    return PydanticCustomError("bad_key", "{message}", {"key": key, "message": message})


class Choice(str, Enum):
    """A member equals its value, prints as it, and can be named in any case."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return look_up(cls.__name__, value, {member.value: member for member in cls})


class Settings(BaseModel):
    """Validated on every way in. Fields may also be given by position."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, arbitrary_types_allowed=True)

    # Keys of coreai-opt that qk lacks, each with the one value, besides an empty one, that asks for nothing.
    _UNSUPPORTED: ClassVar[Mapping[str, object]] = {}

    def __init__(self, /, *args: Any, **fields: Any) -> None:
        cls = type(self)
        names = [name for name, field in cls.model_fields.items() if not field.kw_only]
        if len(args) > len(names):
            raise TypeError(f"{cls.__name__} takes at most {len(names)} arguments, but got {len(args)}")
        super().__init__(**dict(zip(names, args, strict=False)), **fields)

    # Nested settings come as dicts, and need not pass through here.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for key in (key for key in data if key not in cls.model_fields):
            if key not in cls._UNSUPPORTED:
                raise key_error(key, f"unknown key {key!r}{suggestion(key, cls.model_fields)}")
            if data[key] not in (None, {}, [], cls._UNSUPPORTED[key]):
                raise key_error(key, f"qk does not support {key}={data[key]!r}")
        return {key: value for key, value in data.items() if key in cls.model_fields}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A field that is newer than a pickle takes its default."""
        super().__setstate__(state)
        for name, field in type(self).model_fields.items():
            vars(self).setdefault(name, field.get_default())

    def model_copy(self: _Self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> _Self:
        """A copy with some fields changed. Unlike pydantic's own, it validates them."""
        return self.model_validate({**dict(super().model_copy(deep=deep)), **(update or {})})


class Value(Settings):
    """Settings that cannot change, and so can be shared and hashed."""

    model_config = ConfigDict(frozen=True)
