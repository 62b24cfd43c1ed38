// requant: an exact offset, one of the arithmetics, then the output zero point and range.
#pragma once

#include "core/arithmetic.h"
#include "core/level.h"

namespace qk {

// A wide call follows the definition: it saturates r to int32, adds the zero point exactly, and may wrap.
template <class Scaling, bool kWide>
class Requant {
  static constexpr bool kFixedPoint =
      std::is_same_v<Scaling, FixedPoint32> || std::is_same_v<Scaling, FixedPoint64>;

 public:
  using In = int32_t;

  template <template <class> class V>
  struct Params {
    V<int32_t> lowest_x, highest_x, offset;
    typename Scaling::template Params<V> scaling;
    V<int32_t> zero_point;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.lowest_x...);
    visit(p.highest_x...);
    visit(p.offset...);
    Scaling::each_field(visit, p.scaling...);
    visit(p.zero_point...);
  }

  QK_INLINE explicit Requant(const Options& o) : options_(o) {}

  // The offset takes 33 bits, yet v = clamp(x + offset) needs only 32: clamp x to where the sum is in range,
  // and add with wraparound. If no x is in range, the nearest one is given the offset that reaches the bound.
  QK_INLINE Params<Scalar> prepare(double input_scale, double output_scale, int32_t input_zero_point,
                                   int32_t output_zero_point, int32_t bias) const {
    Ends ends{.zero_point = output_zero_point};
    const auto scaling = Scaling::prepare(input_scale, output_scale, options_, ends);
    const int32_t zero_point = kWide || kFixedPoint ? ends.zero_point : less_bias(ends.zero_point);
    if (options_.no_offset) return {ends.lowest_v, ends.highest_v, 0, scaling, zero_point};
    const int64_t lowest_v = ends.lowest_v, highest_v = ends.highest_v;
    const int64_t offset =
        clamp(int64_t{bias} - input_zero_point, lowest_v - INT32_MAX, highest_v - INT32_MIN);
    return {saturate_int32(lowest_v - offset), saturate_int32(highest_v - offset), convert<int32_t>(offset),
            scaling, zero_point};
  }

  template <class I>
  QK_INLINE auto operator()(I x, const auto& p) const {
    const bool bounds_v = std::is_same_v<Scaling, FixedPoint32> && !options_.small_ratio;
    if (bounds_v || !options_.no_offset) x = wrapping_add(clamp(x, p.lowest_x, p.highest_x), p.offset);
    auto r = Scaling::apply(x, p.scaling, options_);
    if constexpr (kWide) {
      const Sum<I> y = add_int32(saturated(r), p.zero_point);
      const I clamped = unclamped(y.saturated, options_).clamped();
      return flagged(options_.overflow == Overflow::kClamp ? clamped : y.wrapped,
                     (clamped == y.saturated) & (clamped == y.wrapped));
    } else {
      if (options_.small_ratio) return unclamped(to_int32(r) + shared_zero_point(), options_);
      if constexpr (kFixedPoint) {
        return unclamped(r + p.zero_point, options_);
      } else {
        return unclamped(add_rounded(r, options_.rounding, p.zero_point), options_);
      }
    }
  }

 private:
  // It spares a load from a table in which every lane has the same. mlir has added it before rounding.
  QK_INLINE int32_t shared_zero_point() const {
    return options_.arithmetic == Arithmetic::kMlir ? 0 : options_.output_zero_point;
  }

  // R(r), for an r in range, as it is with a small ratio.
  QK_INLINE auto to_int32(auto r) const {
    if constexpr (kFixedPoint) {
      return convert<int32_t>(r);
    } else {
      return round_to_int32(r, options_.rounding);
    }
  }

  QK_INLINE auto saturated(auto r) const {
    if (options_.small_ratio) return to_int32(r);
    if constexpr (!kFixedPoint) r = round(r, options_.rounding);
    return saturate_int32(r);
  }

  Options options_;
};

}  // namespace qk
