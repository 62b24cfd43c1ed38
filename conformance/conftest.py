from seeding import pytest_collectstart, seed  # noqa: F401
