// What the observer's kernels share: a group's state.
#pragma once

#include "cuda/elements.cuh"

namespace qk::cuda {

// The 16-byte loads that a thread has in flight.
inline constexpr int kHeld = 4;

using GroupState = Observed<float, int32_t>;

__device__ __forceinline__ GroupState load_state(const ObserverState& s) {
  return {{*s.min, *s.max}, *s.scale, *s.zero_point};
}

__device__ __forceinline__ void store_state(const ObserverState& s, const GroupState& state) {
  *s.min = state.range.min;
  *s.max = state.range.max;
  *s.scale = state.scale;
  *s.zero_point = state.zero_point;
}

}  // namespace qk::cuda
