// Just enough of CUDA to run the kernels' own source on the host. A block's threads are fibers that take
// turns between barriers, and blocks run one after another.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x = 1;
  dim3() = default;
  explicit dim3(unsigned count) : x(count) {}
};

inline dim3 threadIdx, blockIdx;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  struct CUstream_st* stream;
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

namespace shim {

void run_block(unsigned threads, const std::function<void()>& kernel);
void wait_for_block();
// A warp's barrier, at which each lane leaves a value. Returns all 32, by lane.
const uint64_t* exchange(unsigned lanes, uint64_t value);

}  // namespace shim

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "too large for a kernel's arguments");
  if (config->gridDim.x == 0 || config->blockDim.x > 1024) return cudaErrorInvalidConfiguration;
  // Backwards, since no order is promised.
  for (unsigned block = config->gridDim.x; block-- > 0;) {
    blockIdx.x = block;
    shim::run_block(config->blockDim.x, [&] { kernel(arguments); });
  }
  return cudaSuccess;
}

inline void __syncthreads() { shim::wait_for_block(); }
inline void __syncwarp() { shim::exchange(0xFFFFFFFF, 0); }

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const unsigned other = (threadIdx.x % 32) ^ distance;
  std::memcpy(&value, shim::exchange(lanes, bits) + other, sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned lanes, bool flag) {
  const uint64_t* flags = shim::exchange(lanes, flag);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= flags[lane] << lane;
  return bits;
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }
