"""Text for people: tables, lists, and the names that they type."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import TypeVar

_T = TypeVar("_T")
_MOST_TO_LIST = 12


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns of text, each as wide as its longest entry."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of an error message about `name`: the nearest known name, or else the choices."""
    folded = {choice.lower(): choice for choice in known}
    if nearest := get_close_matches(str(name).lower(), folded, n=1):
        return f"; did you mean {folded[nearest[0]]!r}?"
    choices = [repr(choice) for choice in folded.values()]
    if len(choices) > _MOST_TO_LIST:
        choices[_MOST_TO_LIST:] = ["..."]
    return f"; the choices are {', '.join(choices)}" if choices else ""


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
