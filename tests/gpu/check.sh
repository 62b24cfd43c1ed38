#!/usr/bin/env bash
# Builds qk for the GPU that is here, tests it and times it, with the tools already installed and no network.
#
# usage: tests/gpu/check.sh [STAGE...]    from: build test large sanitize bench; by default, all in that order
set -euo pipefail
cd "$(dirname "$0")/../.."

python=${PYTHON:-python3}
export PYTHONPATH=$PWD/build/gpu/lib:$PWD/tests/gpu${PYTHONPATH:+:$PYTHONPATH}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

# Quick once it has been done, so every stage starts with it.
stage_build() {
  local find_architecture='import torch; print("%d.%d" % torch.cuda.get_device_capability())'
  TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-$("$python" -c "$find_architecture")}
  export TORCH_CUDA_ARCH_LIST
  QK_CUDA=1 QK_BUILD_DIR=build/gpu/cmake "$python" setup.py -q build --build-lib build/gpu/lib
  "$python" -m qk info
}

# Runs pytest on each file at once, and fails if any does. A file with nothing selected (status 5) passes.
each_file() {
  local options=$1
  shift
  printf '%s\n' "$@" | xargs -P "$(getconf _NPROCESSORS_ONLN)" -I{} \
    sh -c "'$python' -m pytest -q -rfEs -p no:cacheprovider -p skip_missing $options {} || [ \$? = 5 ]"
}

stage_test() {
  "$python" -m qk check
  # Triton compiles a kernel for each combination that the suite tries, so the files run side by side.
  for backend in cuda triton; do
    each_file "--backends $backend -m 'on_backend and not slow'" \
      tests/test_*.py tests/gpu/test_device.py tests/{dropin,quantization}/test_*.py
  done
}

stage_large() {
  "$python" -m pytest -q --backends cuda,triton -m slow tests/test_large.py
}

stage_sanitize() {
  local probe='import torch; torch.ones(1, device="cuda").sum().item()'
  if ! compute-sanitizer --error-exitcode 1 "$python" -c "$probe"; then
    echo "NOT RUN: compute-sanitizer is missing, or does not support this device."
    return
  fi
  for tool in memcheck racecheck; do
    # Without torch's caching, each tensor is an allocation of exactly its own size.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 "$python" -m qk check
  done
}

stage_bench() {
  "$python" -m pytest -q bench/test_gpu.py --benchmark-json build/gpu/benchmark.json
}

[ $# -gt 0 ] || set -- build test large sanitize bench
for stage in "$@"; do
  declare -F "stage_$stage" > /dev/null || { echo "unknown stage '$stage'; see $0" >&2; exit 2; }
done
stage_build
for stage in "$@"; do
  [ "$stage" = build ] || "stage_$stage"
done
