"""For a conftest.py to import, so that a test gets the same random numbers whichever others run."""

import pytest
import torch


def pytest_collectstart():
    """Some models are built as a module's parameters are collected."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
