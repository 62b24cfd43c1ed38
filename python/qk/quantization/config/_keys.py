"""The keys of a config's dicts: reading them as people write them, and matching names against them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from qk._capture.aten import canonical
from qk.quantization._settings import key_error

ALL = "*"

_SECONDS_A_NAME = 1


def type_name(selector: object) -> str:
    """A class's full name. A name stays a name: looking it up could import something."""
    if isinstance(selector, type) and issubclass(selector, nn.Module):
        return f"{selector.__module__}.{selector.__qualname__}"
    if isinstance(selector, str) and selector:
        return selector
    raise ValueError(f"expected a subclass of torch.nn.Module or its name, not {selector!r}")


def op_type(name: object) -> str:
    """One name for an op's spellings."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"expected the name of an op, such as 'linear' or 'add', not {name!r}")
    return canonical(name)


def pattern(selector: object) -> str:
    # The children of a Sequential have numbers for names.
    if isinstance(selector, bool) or not isinstance(selector, str | int):
        raise ValueError(f"expected a regular expression for a name, not {selector!r}")
    try:
        return re.compile(str(selector)).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{selector!r} is not a regular expression ({error}); '.*' matches any text"
        ) from None


def index(key: object) -> int | str:
    if key == ALL:
        return ALL
    if not str(key).isdecimal():
        raise ValueError(f"expected an index such as 0, or '*' for all, not {key!r}")
    return int(str(key))


def read_keys(mapping: Any, read_key: Callable[[Any], Any]) -> Any:
    if not isinstance(mapping, Mapping):
        return {} if mapping is None else mapping
    result = {}
    for key, value in mapping.items():
        try:
            name = read_key(key)
        except ValueError as error:
            raise key_error(key, str(error)) from None
        if name in result:
            raise key_error(key, f"{name!r} is given twice")
        result[name] = value
    return result


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Those that the pattern matches whole. Python's own `re` cannot be stopped once it backtracks."""
    import regex

    matches = regex.compile(pattern).fullmatch
    try:
        return [name for name in names if matches(name, timeout=_SECONDS_A_NAME)]
    except TimeoutError:
        raise ValueError(
            f"matching {pattern!r} takes too long, as a repeat inside a repeat can; '.*' matches any text"
        ) from None
