// Just enough of CUDA to run the kernels' own source on the host. A block's threads are fibers that take
// turns between barriers, and blocks run one after another.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <span>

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

inline dim3 threadIdx, blockIdx, gridDim;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  struct CUstream_st* stream;
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

namespace shim {

// `kernel` is the function's address, and `run_thread` calls it with the arguments.
void launch(const void* kernel, unsigned blocks, unsigned threads, std::span<const std::byte> arguments,
            const std::function<void()>& run_thread);
void wait_for_block();
// A warp's barrier, at which each lane leaves a value. Returns all 32, by lane.
const uint64_t* exchange(unsigned lanes, uint64_t value);

}  // namespace shim

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "too large for a kernel's arguments");
  if (config->gridDim.x == 0 || config->blockDim.x > 1024) return cudaErrorInvalidConfiguration;
  gridDim = config->gridDim;
  shim::launch(reinterpret_cast<const void*>(kernel), config->gridDim.x, config->blockDim.x,
               std::as_bytes(std::span(&arguments, 1)), [&] { kernel(arguments); });
  return cudaSuccess;
}

inline void __syncthreads() { shim::wait_for_block(); }
inline void __syncwarp() { shim::exchange(0xFFFFFFFF, 0); }

template <class T>
T __shfl_sync(unsigned lanes, T value, int other) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, shim::exchange(lanes, bits) + other, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  return __shfl_sync(lanes, value, (threadIdx.x % 32) ^ distance);
}

inline unsigned __ballot_sync(unsigned lanes, bool flag) {
  const uint64_t* flags = shim::exchange(lanes, flag);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= flags[lane] << lane;
  return bits;
}

inline bool __all_sync(unsigned lanes, bool flag) { return __ballot_sync(lanes, flag) == lanes; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }
