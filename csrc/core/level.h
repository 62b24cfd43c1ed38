// The last steps of quant and requant in a narrow call: round, add the zero point, and clamp.
#pragma once

#include "core/options.h"

namespace qk {

// An integer result with its clamp still to do, since a vector store can clamp after it has narrowed, at a
// quarter of the cost.
template <class I>
struct Unclamped {
  I level;
  int32_t lowest, highest;

  QK_INLINE I clamped() const { return clamp(level, lowest, highest); }
};

template <class I>
QK_INLINE Unclamped<I> unclamped(I level, const Options& o) {
  return {level, o.quant_min, o.quant_max};
}

// R(t), for a t that int32 can hold.
template <class F>
QK_INLINE auto round_to_int32(F t, Rounding mode) {
  if constexpr (sizeof(Lane<F>) == 4) {
    if (mode == Rounding::kHalfEven) return nearest_int32(t);
  }
  return convert<int32_t>(round(t, mode));
}

// Floats near 1.5 * 2^23 are one apart. Adding it to a t within +-2^22 therefore rounds t to even, and leaves
// that integer in the low bits of the sum. Read as integers, the sums of any other t are still in order, once
// the negative ones are raised to 0. They lie beyond every narrow range, on the right side.
inline constexpr float kIntegerBias = 0x1.8p23f;

// The zero point as add_rounded() wants it.
QK_INLINE int32_t less_bias(int32_t zero_point) {
  return zero_point - reinterpret<int32_t>(float{kIntegerBias});
}

// R(t) + zero_point, for any t but NaN.
template <class F, class I>
QK_INLINE I add_rounded(F t, Rounding mode, I zero_point_less_bias) {
  if (sizeof(Lane<F>) == 8 || mode != Rounding::kHalfEven) t = round(t, mode);
  return at_least(reinterpret<int32_t>(convert<float>(t) + float{kIntegerBias}), 0) + zero_point_less_bias;
}

}  // namespace qk
