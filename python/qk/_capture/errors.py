"""How graph mode refuses a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Uncapturable(RuntimeError):
    def __str__(self) -> str:
        return (
            f"graph mode cannot capture this model: {super().__str__()}\n"
            "QuantizerConfig(execution_mode='eager') captures no graph, and takes any model."
        )


@contextmanager
def refusing_on_error(what: str) -> Iterator[None]:
    """torch.export raises many types of error, some a page long. The first paragraph gives the cause."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise Uncapturable(f"{what} with {type(error).__name__}: {cause}") from error
