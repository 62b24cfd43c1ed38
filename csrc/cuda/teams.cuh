// A block's threads, divided into teams that each reduce their values to one.
#pragma once

#include <bit>

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace qk::cuda {

class Teams {
 public:
  // Both are powers of two, and their product fits in a block. Up to a warp of teams may work `abreast`: then
  // neighbouring threads have the same lane of different teams.
  explicit Teams(int64_t lanes = 1, int64_t abreast = 1)
      : lane_shift_(std::countr_zero<uint64_t>(abreast)),
        span_shift_(std::countr_zero<uint64_t>(lanes * abreast)) {}

  int64_t warps(int64_t teams) const { return ceil_div(ceil_div(teams, abreast()) * span(), kWarp); }
  __host__ __device__ int lanes() const { return span() >> lane_shift_; }

  __device__ int lane() const { return (threadIdx.x & (span() - 1)) >> lane_shift_; }
  __device__ int64_t index() const {
    const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
    return (thread >> span_shift_ << lane_shift_) + (thread & (abreast() - 1));
  }

  // Gives each lane the merge() of its team's values, taken in a fixed order. It is also a barrier for the
  // team, and the whole block must call it.
  template <class T>
  __device__ __forceinline__ T fold(T value) const {
    for (int distance = abreast(); distance < at_most(span(), kWarp); distance *= 2) {
      value.merge(shuffled(value, distance));
    }
    if (span() <= kWarp) return __syncwarp(), value;

    __shared__ T values[kBlockThreads];
    values[threadIdx.x] = value;
    __syncthreads();
#pragma unroll 1
    for (int distance = kWarp; distance < span(); distance += kWarp) {
      value.merge(values[threadIdx.x ^ distance]);
    }
    __syncthreads();
    return value;
  }

 private:
  __host__ __device__ int abreast() const { return 1 << lane_shift_; }
  __host__ __device__ int span() const { return 1 << span_shift_; }

  template <class T>
  static __device__ __forceinline__ T shuffled(const T& value, int distance) {
    auto unit = same_bytes<Unit<uint64_t, sizeof(T) / sizeof(uint64_t)>>(value);
    for (uint64_t& word : unit.words) word = __shfl_xor_sync(kAllLanes, word, distance);
    return same_bytes<T>(unit);
  }

  int lane_shift_, span_shift_;
};

}  // namespace qk::cuda
