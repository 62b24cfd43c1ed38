"""Runs a test file as two gloo processes on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def run_on_two_ranks(file, folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen([sys.executable, file, str(rank), folder], env=environment) for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@contextmanager
def as_rank():
    """For the file's main block. Gives the rank and a folder that both can see, and then ends the process."""
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=200))
    yield rank, folder
    dist.destroy_process_group()
    # A device mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
    os._exit(0)
