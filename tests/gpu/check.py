"""Builds, checks, times and tests qk on the GPU that is here, within a time limit and with no network.

It goes on after a failure, since a machine with a GPU may be hard to get again. `make gpu-check` runs it.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from math import ceil
from pathlib import Path

from verdict import Outcome, verdict

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/gpu"
STAGES = ("build", "bench", "check", "test", "large", "sanitize")
GPU_BACKENDS = {"cuda": "native", "triton": "triton"}
CORES = len(os.sched_getaffinity(0))
WIND_DOWN = 15  # seconds for pytest to finish its test and write its report, before it is killed

# `python -m qk check` passes over a back end that is missing, which here is a failure.
CHECK = """
import sys
from qk._cli import check, info
from qk._ops.backends import why_missing
info.run()
sys.exit(check.run() or next(filter(None, (why_missing(kind, "cuda") for kind in sys.argv[1:])), 0))
"""


class Runner:
    """Runs commands, and keeps their logs and outcomes."""

    def __init__(self, logs: Path) -> None:
        self.logs, self.outcomes = logs, list[Outcome]()
        paths = [BUILD / "lib", BUILD / "site", Path(__file__).parent, os.environ.get("PYTHONPATH", "")]
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        self.env |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self.env["TRITON_DISABLE_LINE_INFO"] = "1"  # it compiles sooner

    def run(self, name: str, log: str, deadline: float, *command: str | Path, **env: str) -> Outcome:
        start, path = time.time(), self.logs / f"{log}.log"
        with tempfile.NamedTemporaryFile() as records, path.open("a", encoding="utf-8") as file:
            print("$", *command, file=file, flush=True)
            env |= {"QK_CHECK_RECORDS": records.name, "QK_CHECK_DEADLINE": str(deadline - WIND_DOWN)}
            try:
                status = _run_until(deadline, command, file.fileno(), self.env | env)
            except OSError as error:
                print(error, file=file, flush=True)
                status = 127
            last_line = path.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
            outcome = Outcome(name, status, time.time() - start, last_line)
            outcome.read(Path(records.name))
        self.outcomes.append(outcome)
        return outcome

    def python(self, name: str, log: str, deadline: float, *arguments: str | Path, **env: str) -> Outcome:
        return self.run(name, log, deadline, sys.executable, *arguments, **env)

    def pytest(self, name: str, deadline: float, *arguments: str | Path, log: str = "") -> Outcome:
        options = "-q -rfE --tb=short --maxfail=300 --disable-warnings --continue-on-collection-errors"
        plugins = "-p no:cacheprovider -p check_plugin"
        return self.python(
            name, log or name, deadline, "-m", "pytest", *f"{options} {plugins}".split(), *arguments
        )


def _run_until(deadline: float, command: tuple[str | Path, ...], log: int, env: dict[str, str]) -> int | None:
    """Gives the exit status, or None if time ran out. No process that it started is left running."""
    process = subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=ROOT, start_new_session=True)
    try:
        return process.wait(deadline - time.time())
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def build(runner: Runner, deadline: float, backends: list[str]) -> None:
    """If the CUDA kernels do not build, they are dropped from `backends`, and the others still get a turn."""
    command = "setup.py", "-q", "build", "--build-lib", BUILD / "lib"
    env = {"QK_BUILD_DIR": str(BUILD / "cmake")}
    if "cuda" in backends:
        find_card = "import torch; print('%d.%d' % torch.cuda.get_device_capability())"
        env["TORCH_CUDA_ARCH_LIST"] = os.environ.get("TORCH_CUDA_ARCH_LIST") or (
            subprocess.run([sys.executable, "-c", find_card], capture_output=True, text=True).stdout
        )
        if runner.python("build", "build", deadline, *command, QK_CUDA="1", **env).status == 0:
            return
        backends.remove("cuda")
    runner.python("build, no CUDA", "build", deadline, *command, QK_CUDA="0", **env)


def check(runner: Runner, deadline: float, backends: list[str]) -> None:
    kinds = [GPU_BACKENDS[name] for name in backends if name in GPU_BACKENDS]
    runner.python("check", "check", deadline, "-c", CHECK, *kinds)


def _rows(backends: list[str]) -> tuple[str, ...]:
    return (
        "bench/test_gpu.py" if set(backends) <= set(GPU_BACKENDS) else "bench",
        "--backend",
        ",".join(backends),
    )


def compile_rows(runner: Runner, deadline: float, backends: list[str]) -> None:
    """Fills Triton's and Inductor's caches on every core, which the timed run would do on one."""
    options = "--benchmark-disable", f"-n{CORES}", "--dist=worksteal"
    runner.pytest("compile", deadline, *_rows(backends), *options, log="bench")


def bench(runner: Runner, deadline: float, backends: list[str]) -> None:
    output = "--benchmark-quiet", "--benchmark-json", runner.logs / "bench.json"
    runner.pytest("bench", deadline, *_rows(backends), *output)


def suite(runner: Runner, deadline: float, backend: str) -> None:
    """Triton compiles a kernel for each combination that the suite tries, so it gets every core."""
    patterns = (
        "test_*.py",
        "gpu/test_device.py",
        "gpu/test_models.py",
        "dropin/test_*.py",
        "quantization/test_*.py",
    )
    files = [file.relative_to(ROOT) for pattern in patterns for file in sorted(ROOT.glob(f"tests/{pattern}"))]
    workers = CORES if backend == "triton" else ceil(CORES / 4)
    options = (
        "--backends",
        backend,
        "-m",
        "on_backend and not slow",
        f"-n{workers}",
        "--dist=worksteal",
    )
    runner.pytest(f"test-{backend}", deadline, *options, *files)


def large(runner: Runner, deadline: float, backends: list[str]) -> None:
    runner.pytest("large", deadline, "--backends", ",".join(backends), "-m", "slow", "tests/test_large.py")


def sanitize(runner: Runner, deadline: float) -> None:
    for tool in ("memcheck", "racecheck"):
        command = (
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            sys.executable,
            "-m",
            "qk",
            "check",
        )
        # Without torch's caching, each tensor is an allocation of exactly its own size.
        runner.run(tool, "sanitize", deadline, *command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def run_stages(runner: Runner, end: float, stages: list[str], backends: list[str]) -> None:
    build(runner, end, backends)  # quick once it has been done, so every run starts with it
    if runner.outcomes[-1].status != 0 or not backends:
        return

    later = {
        "check": [partial(check, runner, end, backends)],
        "test": [partial(suite, runner, end, backend) for backend in backends],
        "large": [partial(large, runner, end, backends)],
        "sanitize": [partial(sanitize, runner, end)],
    }
    jobs = [job for stage in stages for job in later.get(stage, [])]
    if "bench" in stages:  # alone, and before the tests, which can use up any amount of time
        deadline = (time.time() + end) / 2 if jobs else end
        compile_rows(runner, (time.time() + deadline) / 2, backends)
        bench(runner, deadline, backends)
    with ThreadPoolExecutor(len(jobs) + 1) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--backends", nargs="+", default=GPU_BACKENDS, help="an ISA rehearses with no GPU")
    parser.add_argument("--logs", type=Path, default=BUILD / "logs", help="the folder to write to")
    parser.add_argument("--seconds", type=float, default=470, help="the time limit")
    parser.add_argument("--wheels", type=Path, help="a folder of packages that this machine lacks")
    arguments = parser.parse_args()
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} holds no wheels")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    end, logs = time.time() + arguments.seconds, arguments.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    for name in (*STAGES, *(f"test-{backend}" for backend in arguments.backends)):
        (logs / f"{name}.log").unlink(missing_ok=True)
    (logs / "bench.json").unlink(missing_ok=True)

    runner = Runner(logs)
    if arguments.wheels:
        install = "-m", "pip", "install", "--no-index", "--no-deps", "--upgrade", "--target", BUILD / "site"
        runner.python("wheels", "build", end, *install, *sorted(arguments.wheels.resolve().glob("*.whl")))
    run_stages(runner, end, list(arguments.stages), list(arguments.backends))

    lines = verdict(runner.outcomes, logs)
    report = {"verdict": lines, "commands": [asdict(outcome) for outcome in runner.outcomes]}
    (logs / "verdict.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
    print(*lines, sep="\n")
    return 0 if all(outcome.word == "ok" for outcome in runner.outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
