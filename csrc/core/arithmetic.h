// The ways in which runtimes scale an int32 accumulator v and round it. See docs/reference/targets.md.
//
// apply() gives either the integer r, or a float t whose rounding is r. prepare() takes the two scales, and
// may take over a share of the work on either side of it through `Ends`.
#pragma once

#include "core/multiplier.h"
#include "core/options.h"

namespace qk {

struct Ends {
  int32_t lowest_v = INT32_MIN;  // v is saturated to these
  int32_t highest_v = INT32_MAX;
  int32_t zero_point;  // added to r
};

// float32 and float64: one product with the ratio of the scales.
template <class Real>
struct FloatRatio {
  template <template <class> class V>
  struct Params {
    V<Real> ratio;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) { visit(p.ratio...); }

  static QK_INLINE Params<Scalar> prepare(double input_scale, double output_scale, const Options&, Ends&) {
    return {Real(input_scale) / Real(output_scale)};
  }
  static QK_INLINE auto apply(auto v, const auto& p, const Options&) { return convert<Real>(v) * p.ratio; }
};

// ascend: a ratio with 10 bits of mantissa, and a result of 9 bits. Whole bounds commute with rounding.
struct AscendRatio : FloatRatio<float> {
  static QK_INLINE float truncate(float ratio) {
    return reinterpret<float>(reinterpret<int32_t>(ratio) & ~0x1FFF);
  }

  static QK_INLINE Params<Scalar> prepare(double input_scale, double output_scale, const Options& o,
                                          Ends& e) {
    return {truncate(FloatRatio::prepare(input_scale, output_scale, o, e).ratio)};
  }
  static QK_INLINE auto apply(auto v, const auto& p, const Options& o) {
    return clamp(FloatRatio::apply(v, p, o), -256.0f, 255.0f);
  }
};

// qdq and mlir: dequantize, then quantize. mlir adds the zero point before it rounds.
struct TwoScales {
  template <template <class> class V>
  struct Params {
    V<float> input_scale, output_scale, early_zero_point;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.input_scale...);
    visit(p.output_scale...);
    visit(p.early_zero_point...);
  }

  static QK_INLINE Params<Scalar> prepare(double input_scale, double output_scale, const Options& o,
                                          Ends& e) {
    const int32_t early = o.arithmetic == Arithmetic::kMlir ? e.zero_point : 0;
    e.zero_point -= early;
    return {float(input_scale), float(output_scale), float(early)};
  }
  static QK_INLINE auto apply(auto v, const auto& p, const Options&) {
    return convert<float>(v) * p.input_scale / p.output_scale + p.early_zero_point;
  }
};

// Values on a GPU go unchecked, so a given pair is forced into range: a bad one must not shift too far.
QK_INLINE Multiplier multiplier_from(double first, double second, const Options& o) {
  if (!o.presplit) return quantize_multiplier(first / second);
  return {int32_t(clamp(first, 0.0, double{INT32_MAX})), int32_t(clamp(second, 0.0, 62.0))};
}

// fixed and fixed_double as they are defined, on the exact 64-bit product.
struct FixedPoint64 {
  template <template <class> class V>
  struct Params {
    V<int32_t> multiplier, first_shift, second_shift;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.multiplier...);
    visit(p.first_shift...);
    visit(p.second_shift...);
  }

  static QK_INLINE Params<Scalar> prepare(double first, double second, const Options& o, Ends&) {
    const Multiplier m = multiplier_from(first, second, o);
    const int32_t first_shift = o.arithmetic == Arithmetic::kFixedDouble ? at_most(m.shift, 31) : 0;
    return {m.value, first_shift, m.shift - first_shift};
  }
  static QK_INLINE auto apply(auto v, const auto& p, const Options& o) {
    const auto product = convert<int64_t>(v) * convert<int64_t>(p.multiplier);
    const auto high = rounding_shift(product, convert<int64_t>(p.first_shift), Rounding::kHalfUp);
    return rounding_shift(high, convert<int64_t>(p.second_shift), o.rounding);
  }
};

// The same two in 32-bit lanes, for narrow calls. Both keep the product's bits from 2^31 up, and round
// away the remaining n - 31.
//
// fixed_double rounds that high half to nearest, by definition. fixed must round once, so it takes the
// floor and sets the last bit if anything was dropped. With two or more bits still to go, this "sticky"
// bit lies below the half, where all that matters is whether the remainder is zero.
//
// So n must be at least 31, or 33. A smaller one is raised by doubling M while it fits, and then v. By then
// M >= 2^30, so |v| = 2^30 after its shift gives |r| >= 2^27, beyond any narrow range: v may be saturated
// there. For the same reason no shift of v need exceed 28, which takes v = 1 to r >= 2^25.
struct FixedPoint32 {
  template <template <class> class V>
  struct Params {
    V<int32_t> multiplier, left_shift, right_shift;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.multiplier...);
    visit(p.left_shift...);
    visit(p.right_shift...);
  }

  static QK_INLINE Params<Scalar> prepare(double first, double second, const Options& o, Ends& e) {
    auto [multiplier, shift] = multiplier_from(first, second, o);
    if (multiplier == 0) shift = 62;  // so that every small ratio leaves bits to shift out
    const int32_t least_shift = o.arithmetic == Arithmetic::kFixedDouble ? 31 : 33;
    for (; shift < least_shift && multiplier < (1 << 30); ++shift) multiplier *= 2;
    const int32_t left_shift = clamp(least_shift - shift, 0, 28);
    if (shift <= least_shift && multiplier >= (1 << 30)) {
      e.highest_v = 1 << (30 - left_shift);
      e.lowest_v = -e.highest_v;
    }
    return {multiplier, left_shift, at_least(shift, least_shift) - 31};
  }

  template <class I>
  static QK_INLINE I apply(I v, const auto& p, const Options& o) {
    if (!o.small_ratio) v = v << p.left_shift;
    // half_up needs only the bit below the result's last, if there is one to shift out.
    const auto half_up = [&](I value) { return ((value >> (p.right_shift - 1)) + 1) >> 1; };
    if (o.arithmetic == Arithmetic::kFixedDouble) {
      const I high = multiply_q31<1 << 30>(v, p.multiplier);
      // One less turns a negative tie downwards, and moves nothing else.
      if (o.small_ratio && o.rounding == Rounding::kHalfAway) return half_up(high + (v >> 31));
      if (o.small_ratio && o.rounding == Rounding::kHalfUp) return half_up(high);
      return rounding_shift(high, p.right_shift, o.rounding);
    }
    I high = multiply_q31<0>(v, p.multiplier);
    if (o.rounding == Rounding::kHalfUp) return half_up(high);
    const auto dropped = (reinterpret<uint32_t>(v) * reinterpret<uint32_t>(p.multiplier)) << 1;
    high = high | reinterpret<int32_t>(at_most(dropped, 1u));
    return rounding_shift(high, p.right_shift, o.rounding);
  }
};

}  // namespace qk
