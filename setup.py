"""Builds the native code with CMake and Ninja. The rest of the package's description is in pyproject.toml."""

import importlib.machinery
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CUDA_LIBRARY = "libqk_cuda.so"
TORCH_REQUIREMENT = "torch>=2.11"


def find_torch() -> Path | None:
    """The user's torch if it is new enough, else the build environment's.

    pip hides the user's packages from an isolated build, but sysconfig still says where they are. Using their
    headers saves downloading a second torch of several gigabytes.
    """
    for folder in [sysconfig.get_paths()["platlib"], *sys.path, site.getusersitepackages()]:
        spec = importlib.machinery.PathFinder.find_spec("torch", [folder])
        if spec is None or spec.origin is None:
            continue
        package = Path(spec.origin).parent
        shim = package / "include/torch/csrc/stable/c/shim.h"
        if shim.exists() and "TORCH_VERSION_2_11_0" in shim.read_text(encoding="utf-8"):
            return package
    return None


def find_nvcc() -> str | None:
    homes = [Path(home) / "bin" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    search_path = os.pathsep.join([*map(str, homes), os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    return shutil.which(os.environ.get("CUDACXX", "nvcc"), path=search_path)


def default_architectures(nvcc: str) -> list[str]:
    """Machine code serves its whole major version, and the PTX any later card that has none of its own."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    wanted = {"sm_75": "7.5", "sm_80": "8.0", "sm_90": "9.0+PTX", "sm_100": "10.0", "sm_120": "12.0"}
    return [entry for code, entry in wanted.items() if code in known]


def cuda_architectures(nvcc: str) -> str:
    """TORCH_CUDA_ARCH_LIST in CMake's spelling: "8.0;9.0+PTX" is "80-real;90"."""
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    architectures = []
    for entry in asked or default_architectures(nvcc):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise RuntimeError(
                f"TORCH_CUDA_ARCH_LIST holds {entry!r}, but each entry must look like 8.0 or 9.0+PTX"
            )
        architectures.append(match[1] + match[2] + ("" if match[3] else "-real"))
    return ";".join(architectures)


def why_no_cuda(torch_dir: Path, nvcc: str | None) -> str | None:
    torch_cuda = re.search(r"^cuda\b.*= ['\"](\d+)\.", (torch_dir / "version.py").read_text(), re.MULTILINE)
    if torch_cuda is None:
        return "torch was built without CUDA"
    if nvcc is None:
        return "nvcc was not found"
    if f"release {torch_cuda[1]}." not in subprocess.check_output([nvcc, "--version"], text=True):
        return f"{nvcc} is not from CUDA {torch_cuda[1]}, as torch is"
    return None


def cuda_options(torch_dir: Path) -> dict[str, str]:
    """CUDA is built if it can be, with or without a GPU. QK_CUDA=1 insists, and QK_CUDA=0 declines."""
    asked, nvcc = os.environ.get("QK_CUDA", ""), find_nvcc()
    if asked not in ("", "0", "1"):
        raise RuntimeError(f"QK_CUDA is {asked!r}, but must be 0 or 1")
    reason = "QK_CUDA was 0" if asked == "0" else why_no_cuda(torch_dir, nvcc)
    if reason is None:
        return {
            "QK_CUDA": "ON",
            "CMAKE_CUDA_COMPILER": str(nvcc),
            "CMAKE_CUDA_ARCHITECTURES": cuda_architectures(str(nvcc)),
        }
    if asked == "1":
        raise RuntimeError(f"QK_CUDA is 1, but {reason}")
    return {"QK_CUDA": "OFF", "QK_WHY_NO_CUDA": reason}


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        torch_dir = find_torch()
        if torch_dir is None:
            raise RuntimeError(
                f"building qk needs {TORCH_REQUIREMENT}; install it, or let pip isolate the build"
            )
        # A build folder that lasts makes rebuilding quick. Otherwise start afresh: a cache left by an earlier
        # isolated build would name tools that have since been deleted.
        kept = os.environ.get("QK_BUILD_DIR")
        build_dir = Path(kept or Path(self.build_temp) / "cmake").resolve()
        if not kept:
            shutil.rmtree(build_dir, ignore_errors=True)
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": destination,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "QK_TORCH_DIR": torch_dir,
            **cuda_options(torch_dir),
        }
        if ccache := shutil.which("ccache"):
            options["CMAKE_CXX_COMPILER_LAUNCHER"] = options["CMAKE_CUDA_COMPILER_LAUNCHER"] = ccache
            os.environ.setdefault("CCACHE_BASEDIR", str(ROOT))  # pip builds in a new folder each time
        run("cmake", "-G", "Ninja", "-S", ROOT, "-B", build_dir, *(f"-D{k}={v}" for k, v in options.items()))
        run("cmake", "--build", build_dir)
        (destination / CUDA_LIBRARY).unlink(
            missing_ok=True
        )  # from an earlier build, perhaps with other options
        run("cmake", "--install", build_dir)

    def copy_extensions_to_source(self) -> None:
        """For an editable install. setuptools knows only of the Python extension."""
        super().copy_extensions_to_source()
        built, in_source = Path(self.build_lib, "qk", CUDA_LIBRARY), ROOT / "python/qk" / CUDA_LIBRARY
        in_source.unlink(missing_ok=True)
        if built.exists():
            shutil.copy(built, in_source)


setup(
    packages=[*find_packages("python"), "qk.triton_kernels"],
    ext_modules=[Extension("qk._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if find_torch() else [TORCH_REQUIREMENT],
)
