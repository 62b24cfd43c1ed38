"""Looking up the names that people type, and saying what they probably meant."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from enum import Enum
from typing import Any, TypeVar

_T = TypeVar("_T")
_MOST_TO_LIST = 12


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of an error message about `name`: the nearest known name, or else the choices."""
    folded = {choice.lower(): choice for choice in known}
    if nearest := get_close_matches(str(name).lower(), folded, n=1):
        return f"; did you mean {folded[nearest[0]]!r}?"
    choices = [repr(choice) for choice in folded.values()]
    if len(choices) > _MOST_TO_LIST:
        choices[_MOST_TO_LIST:] = ["..."]
    return f"; the choices are {', '.join(choices)}" if choices else ""


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def look_up(what: str, name: object, table: Mapping[str, _T]) -> _T:
    """`table[name]`, in any case and with `-` for `_`."""
    if isinstance(name, str):
        if name in table:
            return table[name]
        for key, value in table.items():
            if _plain(key) == _plain(name):
                return value
    hint = suggestion(name, table)
    if hint.endswith("?") and len(table) > 1:
        hint += f" The choices are {', '.join(table)}"
    raise ValueError(f"unknown {what} {name!r}{hint}")


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


class Choice(str, Enum):
    """A member equals its value, prints as it, and can be named in any case."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return look_up(cls.__name__, value, {member.value: member for member in cls})
