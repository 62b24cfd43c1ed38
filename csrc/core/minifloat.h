// Floats of 8, 6 and 4 bits, as the OCP's MX specification defines them. A code is a sign, an exponent and a
// mantissa, from the top bit down.
#pragma once

#include <string_view>

#include "core/dtype.h"

namespace qk {

// What the arithmetic needs to know of one. The default is e4m3.
struct Minifloat {
  int bits = 8, mantissa_bits = 3;
  float top = 448;  // the largest finite value
};

struct FloatType : Minifloat {
  std::string_view name;
  DType storage;  // of a tensor that holds one code in each element
};

// clang-format off
inline constexpr FloatType kFloatTypes[] = {
    {{8, 3, 448},   "e4m3", DType::kFloat8E4M3},
    {{8, 2, 57344}, "e5m2", DType::kFloat8E5M2},
    {{6, 3, 7.5},   "e2m3", DType::kUInt8},
    {{6, 2, 28},    "e3m2", DType::kUInt8},
    {{4, 1, 6},     "e2m1", DType::kUInt8},
};
// clang-format on

constexpr const FloatType* find_float_type(std::string_view name) {
  for (const FloatType& type : kFloatTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

inline constexpr int kFractionBits = 23;  // of float32
inline constexpr int32_t kExponentField = 0x7F800000;

// e8m0, the type of MX's scales, is float32's exponent alone. Its code 0 is 2^-127, and its 255 is not for
// here.
template <class I>
QK_INLINE auto from_e8m0(I code) {
  return reinterpret<float>(at_least(code << kFractionBits, I(1 << (kFractionBits - 1))));
}

// The elements' arithmetic, in float32.
//
// The values from 2^e up to 2^(e + 1) are a binade. With m bits of mantissa they lie 2^(e - m) apart, and so
// do the float32s near 2^(e - m + 23). Adding that number to a magnitude therefore rounds it to the grid,
// with ties to even, and leaves the count of steps in the low bits of the sum. Taking it away again is exact.
// The subnormals have the steps of the lowest binade. For example, in e2m1 (m = 1):
//   2.5 lies in the binade of 2. 2.5 + 2^23 rounds to 2^23 + 2, so the result is 2, which is two steps of 1.
class Minifloats {
 public:
  QK_INLINE explicit Minifloats(Minifloat type)
      : top_(type.top),
        dropped_bits_(kFractionBits - type.mantissa_bits),
        sign_shift_(32 - type.bits),
        // The exponent's bias is 2^(its bits - 1) - 1, and the least normal number is 2^(1 - bias).
        least_normal_((127 + 2 - (1 << (type.bits - type.mantissa_bits - 2))) << kFractionBits),
        nan_code_(type.bits == 8 ? 0x7F : 0) {}

  static QK_INLINE Minifloats e4m3() { return Minifloats(Minifloat{}); }

  // The nearest value, ties to even, flagged unless |t| exceeds the largest. NaN stays NaN. So does the sign
  // of zero, unless `sign_mask` is +0, which drops t's sign.
  template <class F>
  QK_INLINE auto cast(F t, F sign_mask = -0.0f) const {
    const F a = saturated(t), big = times_power_of_two(binade(a), dropped_bits_);
    return flagged(reinterpret<float>(reinterpret<uint32_t>(a + big - big) | sign_of(t, sign_mask)),
                   a == abs(t));
  }

  // The same, with ties toward zero and no -0. Counted in steps, that is ceil(|t| - 1/2).
  template <class F>
  QK_INLINE auto cast_half_down(F t) const {
    const F a = saturated(t), base = binade(a),
            step = times_power_of_two(base, dropped_bits_ - kFractionBits);
    // Neither this nor the sign waits for the other steps.
    const F per_step = reinterpret<float>((uint32_t(254 + kFractionBits - dropped_bits_) << kFractionBits) -
                                          reinterpret<uint32_t>(base));
    return flagged(ceil(a * per_step - 0.5f) * with_sign_of(t, step) + 0.0f, a == abs(t));
  }

  // The code of cast(t). The 6- and 4-bit types have no NaN, and give 0 for it.
  template <class F>
  QK_INLINE auto code_of(F t, F sign_mask = -0.0f) const {
    const F a = saturated(t), base = binade(a);
    const auto steps = reinterpret<int32_t>(a + times_power_of_two(base, dropped_bits_)) & 0x1F;
    // The count's leading one, and any carry from rounding, add themselves to the exponent.
    const auto magnitude = steps + ((reinterpret<int32_t>(base) - least_normal_) >> dropped_bits_);
    const auto sign = reinterpret<int32_t>(sign_of(t, sign_mask) >> sign_shift_);
    return select(t == t, magnitude | sign, decltype(sign)(nan_code_));
  }

  // Bits above the type's own are ignored.
  template <class I>
  QK_INLINE auto value_of(I code) const {
    const I magnitude = code & (INT32_MAX >> sign_shift_), placed = magnitude << dropped_bits_;
    const auto normal = reinterpret<float>(placed + (least_normal_ - (1 << kFractionBits)));
    const auto subnormal = convert<float>(magnitude) * times_power_of_two(reinterpret<float>(least_normal_),
                                                                          dropped_bits_ - kFractionBits);
    auto value = select(placed < (1 << kFractionBits), subnormal, normal);
    // Only the 8-bit types have codes beyond the top. e5m2's first is infinity, and all others are NaN.
    using F = decltype(value);
    value = select(value > top_, select(value == 65536.0f, F(INFINITY), F(NAN)), value);
    return with_sign_of(reinterpret<float>(code << sign_shift_), value);
  }

 private:
  // An integer sum is ready sooner than a product, and the steps of a cast wait for one another.
  template <class F>
  static QK_INLINE F times_power_of_two(F power, int exponent) {
    return reinterpret<float>(reinterpret<uint32_t>(power) + (uint32_t(exponent) << kFractionBits));
  }

  template <class F>
  static QK_INLINE auto sign_of(F t, F sign_mask) {
    return reinterpret<uint32_t>(t) & reinterpret<uint32_t>(sign_mask);
  }
  template <class F>
  QK_INLINE F saturated(F t) const {
    return at_most(abs(t), F(top_));
  }
  template <class F>
  QK_INLINE F binade(F magnitude) const {
    const auto exponent = reinterpret<int32_t>(magnitude) & kExponentField;
    return reinterpret<float>(at_least(exponent, decltype(exponent)(least_normal_)));
  }

  float top_;
  int dropped_bits_, sign_shift_;
  int32_t least_normal_, nan_code_;  // the first as float32's bits
};

}  // namespace qk
