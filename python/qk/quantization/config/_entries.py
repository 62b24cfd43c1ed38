"""Finding the entries of a config that apply to nothing, by noting which are read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qk._text import suggestion
from qk.quantization.config._keys import ALL, matching


class Entries(dict[Any, Any]):
    """One of a config's dicts, during placement. Reading a value marks its key as used."""

    def __init__(self, entries: Mapping[Any, Any], label: str) -> None:
        super().__init__(entries)
        self.label, self._used = label, set[Any]()
        self._sought: dict[Any, None] = {}  # what the model has, in order

    def __getitem__(self, key: Any) -> Any:
        self._used.add(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if self.first_of(key) is not None else default

    def first_of(self, *keys: Any) -> Any:
        """The first of these keys that has an entry, or None."""
        self._sought.update(dict.fromkeys(keys))
        return next((key for key in keys if key in self), None)

    def last_matching(self, name: str) -> str | None:
        """The same, where the keys are regular expressions."""
        self._sought[name] = None
        return next((pattern for pattern in reversed(self) if matching(pattern, [name])), None)

    def unused(self) -> list[str]:
        """A warning for each entry that nothing has read."""
        known = [str(key) for key in self._sought if key != ALL]
        return [
            f"{self.label} has an entry for {key!r}, which applies to nothing that can be quantized"
            + suggestion(key, known)
            for key in self
            if key not in self._used
        ]
