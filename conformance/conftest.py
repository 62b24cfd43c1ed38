from seeding import pytest_collectstart, seed  # type: ignore[import-not-found]  # noqa: F401
