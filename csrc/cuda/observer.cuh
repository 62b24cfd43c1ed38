// What the observer's kernels share: 16-byte units of x, and a group's state.
#pragma once

#include "cuda/elements.cuh"

namespace qk::cuda {

template <class Stored>
inline constexpr int kPerUnit = sizeof(uint4) / sizeof(Stored);

// The loads that a thread has in flight.
inline constexpr int kHeld = 4;

// kCount neighbours, kept as they were loaded: 16-bit ones would otherwise take a register each.
template <class Stored, int kCount = kPerUnit<Stored>>
struct Unit {
  std::conditional_t<kCount == 1, Stored, uint4> bits;

  __device__ __forceinline__ auto at(int i) const {
    return decode(same_bytes<Pack<Stored, kCount>>(bits).element[i]);
  }
};

// Calls `visit` with a value of the type in which a floating `dtype` is stored.
template <class Visitor>
auto visit_floats(DType dtype, Visitor visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kFloat32) return visit(float{});
  return visit(double{});
}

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
