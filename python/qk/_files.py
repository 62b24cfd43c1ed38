"""Writing a file so that a failure leaves the old one."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block ends well.

    Any files that are written beside it are moved first, so that it never lacks them.
    """
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device has nothing to lose
        yield Path(path)
        return
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: it must be a file in a folder that exists")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (new := Path(folder, path.name))
        if path.exists():
            shutil.copymode(path, new)
        for file in sorted(Path(folder).iterdir(), key=lambda file: file == new):
            file.replace(path.parent / file.name)
