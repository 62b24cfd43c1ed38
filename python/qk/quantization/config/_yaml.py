"""Config files.

PyYAML only parses here: none of its constructors runs, so a file can make no object and import nothing. Every
scalar but null stays text for the configs to interpret. A quoted number is then the same as a plain one, and
modules called `on` or `1.10` keep their names.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from qk._files import replacing

_T = TypeVar("_T")
_Path = str | os.PathLike[str]

_MAX_SIZE = 1_000_000
_MAX_DEPTH = 64
_MOST_ERRORS_TO_LIST = 20
_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"!"} | {_STANDARD + tag for tag in ("str", "int", "float", "bool", "null", "seq", "map")}
_NULLS = {"", "~", "null", "none"}


class _Fault(yaml.MarkedYAMLError):
    def __init__(self, where: Any, problem: str) -> None:
        super().__init__(problem=problem, problem_mark=where.start_mark)


def read(source: _Path | IO[str] | IO[bytes], build: Callable[[Any], _T]) -> _T:
    """Builds something from a file's data. Every fault is a ValueError with the file's name and the line."""
    if isinstance(source, str | os.PathLike):
        if "\n" in os.fspath(source):
            raise ValueError("from_yaml takes a path or an open file; wrap YAML text in io.StringIO")
        with open(source, "rb") as file:
            return read(file, build)
    if not hasattr(source, "read"):
        raise ValueError(f"from_yaml takes a path or an open file, not {type(source).__name__}")

    name = getattr(source, "name", "<stream>")
    content = source.read(_MAX_SIZE + 1)
    content = content.encode() if isinstance(content, str) else content
    if len(content) > _MAX_SIZE:
        raise ValueError(f"{name}: a config file may not be larger than 1 MB")
    try:
        _check_events(content)
        root = yaml.compose(content, _LOADER)
        if root is None:
            raise ValueError(f"{name}: the file is empty, but must have a quantization_config")
        return build(_data(root))
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{name}:{line}: {error.reason}; save the file as UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{name}:{_explain_syntax(error, content)}") from None
    except ValidationError as error:
        # A fault in an anchor is reported once, not once for each alias.
        located = (_locate(root, fault) for fault in error.errors()[:_MOST_ERRORS_TO_LIST])
        faults = {(line, message): path for line, path, message in located}
        lines = [f"{name}:{line}: {path}{message}" for (line, message), path in sorted(faults.items())]
        raise ValueError("\n".join(lines)) from None


def write(data: Any, target: _Path | IO[str] | None) -> str:
    text = yaml.safe_dump(data, sort_keys=False)
    if isinstance(target, str | os.PathLike):
        with replacing(target) as path:
            path.write_text(text, encoding="utf-8")
    elif target is not None:
        target.write(text)
    return text


@dataclass
class _Extent:
    """How large and how deep a node is, with its aliases written out."""

    anchor: str | None = None
    size: int = 1
    depth: int = 0


def _check_events(content: bytes) -> None:
    """Refuses tags, and a file that is too large or deep once expanded, before anything is built from it."""
    anchors: dict[str | None, _Extent] = {}
    open_nodes = [_Extent()]
    for event in yaml.parse(content, _LOADER):
        if (tag := getattr(event, "tag", "!") or "!") not in _PLAIN_TAGS:
            raise _Fault(event, f"the tag {tag.replace(_STANDARD, '!!')} is not allowed in a config")
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(_Extent(event.anchor))
            node = _Extent()
        elif isinstance(event, yaml.CollectionEndEvent):
            node = open_nodes.pop()
            anchors[node.anchor] = node
        elif isinstance(event, yaml.ScalarEvent):
            node = anchors[event.anchor] = _Extent(size=len(event.value) + 1)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _Fault(event, f"*{event.anchor} needs a complete &{event.anchor} above it")
            node = anchors[event.anchor]
        else:
            continue
        parent = open_nodes[-1]
        parent.size += node.size
        parent.depth = max(parent.depth, node.depth + 1)
        if parent.size > _MAX_SIZE:
            raise _Fault(event, "aliases expand this file past 1 MB")
        if len(open_nodes) + node.depth > _MAX_DEPTH:
            raise _Fault(event, f"nested more than {_MAX_DEPTH} deep")


def _data(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key: _data(value) for key, (_, value) in _entries(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_data(item) for item in node.value]
    return None if node.value.lower() in _NULLS else node.value


def _entries(node: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The nodes of each key and its value. Merged ones come first, so a mapping's own match last."""
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Fault(key, "a key must be plain text; quote it if it starts with [ or {")
        if key.value in own:
            first = own[key.value][0].start_mark.line + 1
            raise _Fault(key, f"duplicate key {key.value!r}, first given on line {first}")
        own[key.value] = key, value
    if "<<" not in own or own["<<"][0].tag != _STANDARD + "merge":
        return own

    key, sources = own.pop("<<")
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for source in reversed(sources.value) if isinstance(sources, yaml.SequenceNode) else [sources]:
        if not isinstance(source, yaml.MappingNode):
            raise _Fault(key, "<< takes a mapping, or a list of mappings")
        merged |= _entries(source)
    return {name: entry for name, entry in merged.items() if name not in own} | own


def _explain_syntax(error: yaml.MarkedYAMLError, content: bytes) -> str:
    """The line's number and the problem, in plainer words than the parser's for the usual causes."""
    assert error.problem_mark is not None
    number = error.problem_mark.line + 1
    if isinstance(error, _Fault):
        return f"{number}: {error.problem}"

    lines = [line.decode(errors="replace") for line in content.splitlines()[:number]]
    line = lines[-1] if lines else ""
    if "\t" in line:
        return f"{number}: found a tab, but YAML is indented with spaces"
    if re.search(r"\* ?:", line):
        return f'{number}: a key that starts with * needs quotes, as in "*"'
    for earlier, text in enumerate(lines, 1):  # the parser may stumble only some lines later
        if "\N{NO-BREAK SPACE}" in text.partition("#")[0]:
            return f"{earlier}: found a no-break space, where YAML needs a plain one"
    context = f"{error.context} on line {error.context_mark.line + 1}, " if error.context_mark else ""
    return f"{number}: {context}{error.problem}: {line.strip()!r:.60}"


def _locate(root: Any, error: ErrorDetails) -> tuple[int, str, str]:
    """The line, the path of keys and the message of one of pydantic's errors."""
    context = error.get("ctx", {})
    keys: Sequence[object] = [*error["loc"], *([context["key"]] if "key" in context else [])]
    node = marked = root
    for key in keys:
        entries = _entries(node) if isinstance(node, yaml.MappingNode) else {}
        if str(key) not in entries:
            break
        marked, node = entries[str(key)]

    message = error["msg"].removeprefix("Value error, ")
    if error["type"] in ("model_type", "dict_type"):
        message = "expected `key: value` entries"
    if error["type"] not in ("value_error", "bad_key", "missing"):
        message += f", not {error['input']!r:.60}"
    path = ".".join(map(str, error["loc"]))
    return marked.start_mark.line + 1, path and f"{path}: ", message
