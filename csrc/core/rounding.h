// The rounding modes, for floats and for fixed point. Each is exact for every input.
#pragma once

#include "core/lanes.h"

namespace qk {

enum class Rounding : uint8_t { kHalfEven, kHalfAway, kHalfUp, kTowardZero, kFloor, kCeil };

template <class F>
QK_INLINE F round(F t, Rounding mode) {
  using Real = Lane<F>;
  switch (mode) {
    case Rounding::kHalfEven:
      return nearest_even(t);
    case Rounding::kHalfAway:
      // Adding 0.5 would carry 0.49999997 to 1. The float just below 0.5 does not, and it still lifts
      // each tie, because that sum rounds up to the next integer.
      return trunc(t + with_sign_of(t, sizeof(Real) == 4 ? Real(0x1.fffffep-2) : Real(0x1.fffffffffffffp-2)));
    case Rounding::kHalfUp: {
      // Nearest-even differs only at the ties that it sent down. The subtraction is exact.
      const F even = nearest_even(t);
      return select(t - even == Real(0.5), even + Real(1), even);
    }
    case Rounding::kTowardZero:
      return trunc(t);
    case Rounding::kFloor:
      return floor(t);
    case Rounding::kCeil:
      return ceil(t);
  }
  __builtin_unreachable();
}

// R(value / 2^shift), for any shift below the integer's width. Every mode takes the floor, and steps up
// when the remainder exceeds a threshold, so nothing is added that could overflow.
template <class I>
QK_INLINE I rounding_shift(I value, I shift, Rounding mode) {
  using Int = Lane<I>;
  const I down = value >> shift;
  const I mask = ~(I(Int{-1}) << shift);
  const I below_half = mask >> 1;
  const I negative = value >> int{8 * sizeof(Int) - 1};  // -1 or 0
  const auto up_above = [&](I threshold) {
    return down - select((value & mask) > threshold, I(Int{-1}), I(Int{0}));
  };
  switch (mode) {
    case Rounding::kHalfEven:
      return up_above(below_half + (~down & Int{1}));
    case Rounding::kHalfAway:
      return up_above(below_half - negative);
    case Rounding::kHalfUp:
      return up_above(below_half);
    case Rounding::kTowardZero:
      return up_above(mask & ~negative);
    case Rounding::kFloor:
      return down;
    case Rounding::kCeil:
      return up_above(I(Int{0}));
  }
  __builtin_unreachable();
}

}  // namespace qk
