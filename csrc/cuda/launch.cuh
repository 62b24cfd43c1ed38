// Every kernel is a grid of warps. They are independent, unless a team in teams.cuh spans several.
#pragma once

#include <cuda_runtime.h>

#include <bit>
#include <stdexcept>
#include <string>

#include "cuda/run.h"

namespace qk::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlockWarps = 8;
inline constexpr int kBlockThreads = kWarp * kBlockWarps;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kSectorBytes = 32;  // the least that memory gives at a time

// Three blocks keep 48 KB of float32 loads in flight on a multiprocessor, and allow 80 registers a thread.
// Left to choose, the compiler spills to reach four.
inline constexpr int kLeastResidentBlocks = 3;

__device__ inline int lane_index() { return threadIdx.x % kWarp; }
// The shuffle tells the compiler that all lanes agree. What follows from it can then go in the warp's own
// registers, and branches on it need no code for lanes that part.
__device__ inline uint32_t warp_index() {
  return blockIdx.x * kBlockWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
}

// The last block may have warps beyond those asked for.
template <class Arguments>
void launch_warps(void (*kernel)(Arguments), int64_t warps, Stream stream, const Arguments& arguments) {
  const int64_t blocks = ceil_div(warps, kBlockWarps);
  if (blocks == 0) return;
  if (blocks > INT32_MAX / kBlockWarps)
    throw std::runtime_error("qk: the tensor is too large for one CUDA grid");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  if (const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments); error != cudaSuccess) {
    std::string message = std::string("qk: a CUDA kernel failed to launch: ") + cudaGetErrorString(error);
    if (error == cudaErrorNoKernelImageForDevice) {
      message += ". Reinstall qk with this GPU in TORCH_CUDA_ARCH_LIST";
    }
    throw std::runtime_error(message);
  }
}

inline bool aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }
inline bool aligned(const Streams& s) {
  return aligned(s.x) && aligned(s.second) && aligned(s.out) && aligned(s.codes);
}

}  // namespace qk::cuda
