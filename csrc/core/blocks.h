// Block formats: how a block finds its scale from its range, and how its elements are then rounded.
// docs/reference/formats.md has the formulas, and the names here are its own.
#pragma once

#include "core/element.h"
#include "core/observer.h"

namespace qk {

// What the elements of a block share.
template <class F>
struct BlockParams {
  F factor;      // t is v over this, or v times it
  F scale;       // S
  F zero_point;  // added to R(t). For floats it is the cast's sign mask, which is +0 where t is to be 0.
  F low;         // v = x - low
  F offset;      // m
};

template <class F>
struct Block : BlockParams<F> {
  F stored_scale;  // s, which float32 holds exactly
};

// What the three formulas below have in common.
class Blocks {
 public:
  template <template <class> class V>
  using Params = BlockParams<V<float>>;
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.factor...);
    visit(p.scale...);
    visit(p.zero_point...);
    visit(p.low...);
    visit(p.offset...);
  }

  QK_INLINE explicit Blocks(const Options& o)
      : format_(o.format),
        rounding_(o.rounding),
        is_float_(o.is_float),
        floats_(o.minifloat),
        lowest_(float(o.quant_min)),
        highest_(float(o.quant_max)) {}

  // g, from the whole tensor's range. It takes the largest block's scale to e4m3's largest value.
  QK_INLINE float tensor_scale(Range<float> range) const {
    const float amax = greatest_magnitude(range), whole = 448 * format_.divisor;
    const float g = format_.tensor_scale == TensorScale::kMultiplier ? amax / whole : 1 / amax * whole;
    return (g == 0 || g == INFINITY ? 1 : g) - nan_unless_finite(range);
  }

  // Under signed_max, a range whose ends tie in magnitude must have both set to the one that comes first.
  template <class F>
  QK_INLINE Block<F> choose(Range<F> range, float g) const {
    const F amax = greatest_magnitude(range), zero(0.0f);
    F lo = zero - amax, hi = amax;
    if (format_.needs_both_ends()) lo = range.min + 0.0f, hi = range.max + 0.0f;  // the sums make -0 into +0
    if (format_.rule == Rule::kRange0) lo = lesser_number(lo, zero), hi = greater_number(hi, zero);

    // Subtracting +0 keeps even a -0, which is what a zero block's scale is in Q4_0.
    const F span = hi - lo;
    F poison = nan_unless_finite(range);
    if (format_.shifts()) poison = poison + (span - span);  // v would overflow
    F u = by_rule(range, amax, span) - poison;
    if (format_.tensor_scale == TensorScale::kMultiplier) u = u / g;
    if (format_.tensor_scale == TensorScale::kDivisor) u = u * g;
    u = at_least(u, F(format_.min_scale));

    Block<F> block;
    const F s = block.stored_scale = in_storage(u);
    block.scale = whole_scale(s, g);
    set_factor(block, u, g);
    block.low = lo - poison;
    block.offset = zero;
    if (format_.shifts()) {
      block.offset = in_storage(format_.offset == Offset::kMid ? block.low - s * lowest_ : block.low);
      block.zero_point = F(lowest_);
    } else if (format_.offset == Offset::kZeroPoint) {
      const F steps = round_integer(in_input_storage(select(s == 0.0f, zero, lo / s)));
      block.zero_point = clamp(F(lowest_) - steps, F(lowest_), F(highest_));
    } else if (!is_float_) {
      block.zero_point = zero;
    }
    return block;
  }

  // t. The two formulas that round also have a form that starts from it.
  template <class F>
  QK_INLINE F quotient(F x, const auto& p) const {
    const F v = format_.shifts() ? x - p.low : x;
    const F t = format_.quotient == Quotient::kDivide ? v / p.factor : v * p.factor;
    return format_.quotient == Quotient::kReciprocalInput ? in_dtype(t, format_.input) : t;
  }

 protected:
  // q as a float, flagged unless it was clamped. NaN stays NaN.
  template <class F>
  QK_INLINE auto level(F t, const auto& p) const {
    if (is_float_)
      return format_.ties == Ties::kHalfDown ? floats_.cast_half_down(t) : floats_.cast(t, p.zero_point);
    const F unclamped = round_integer(t) + p.zero_point;
    const F q = clamp(unclamped, F(lowest_), F(highest_));
    return flagged(q, q == unclamped);
  }

  template <class F>
  QK_INLINE F restore(F q, const auto& p) const {
    if (format_.offset == Offset::kZeroPoint || format_.offset == Offset::kMin) q = q - p.zero_point;
    return format_.shifts() ? q * p.scale + p.offset : q * p.scale;
  }

  template <class F>
  QK_INLINE F whole_scale(F s, float g) const {
    if (format_.tensor_scale == TensorScale::kNone) return s;
    return format_.tensor_scale == TensorScale::kMultiplier ? s * g : s / g;
  }

  FormatOptions format_;
  Rounding rounding_;
  bool is_float_;
  Minifloats floats_;
  float lowest_, highest_;

 private:
  template <class F>
  static QK_INLINE F greatest_magnitude(Range<F> range) {
    return greater_number(abs(range.min), abs(range.max));
  }
  // Otherwise it is +0.
  template <class F>
  static QK_INLINE F nan_unless_finite(Range<F> range) {
    return (range.min - range.min) + (range.max - range.max);
  }

  template <class F>
  QK_INLINE F by_rule(Range<F> range, F amax, F span) const {
    if (format_.is_pow2()) {
      const auto rounded = reinterpret<uint32_t>(amax) + uint32_t(format_.carry);
      const auto exponent = reinterpret<int32_t>(rounded >> kFractionBits) - format_.top_exponent;
      return from_e8m0(clamp(exponent, 0, 254));
    }
    if (format_.rule == Rule::kSignedMax)
      amax = select(abs(range.max) < abs(range.min), range.min, range.max);
    const bool spans = format_.rule == Rule::kRange || format_.rule == Rule::kRange0;
    return (spans ? in_input_storage(span) : amax) / format_.divisor;
  }

  // Where S is 0 or has no reciprocal, t is to be 0. The factor then makes it +0 or -0, and a float's sign
  // mask drops that sign.
  template <class F>
  QK_INLINE void set_factor(Block<F>& block, F u, float g) const {
    const auto set = [&](auto vanishes, float to_zero, F factor) {
      block.factor = select(vanishes, F(to_zero), factor);
      block.zero_point = select(vanishes, F(0.0f), F(-0.0f));
    };
    if (format_.quotient == Quotient::kDivide) return set(block.scale == 0.0f, INFINITY, block.scale);
    const bool ggml = format_.quotient == Quotient::kGgml;
    const float numerator = format_.tensor_scale == TensorScale::kNone ? 1 : 1 / g;
    F factor = F(numerator) / (ggml ? u : block.stored_scale);
    if (format_.quotient == Quotient::kReciprocalInput) factor = in_dtype(factor, format_.input);
    set((abs(factor) == float(INFINITY)) | ((ggml ? u : block.scale) == 0.0f), 0, factor);
  }

  template <class F>
  QK_INLINE F round_integer(F t) const {
    if (format_.ties == Ties::kHalfDown) return with_sign_of(t, abs(ceil(abs(t) - 0.5f)));
    if (format_.ties == Ties::kAsRounding) return round(t, rounding_);
    // ggml rounds the biased code, so the sum loses more of t's low bits where there is a bias.
    const float bias = format_.offset == Offset::kNone ? -lowest_ : 0;
    return floor(t + (bias + 0.5f)) - bias;
  }

  template <class F>
  static QK_INLINE F in_dtype(F value, DType dtype) {
    if (dtype == DType::kBFloat16) return nearest_bfloat16(value);
    return dtype == DType::kFloat16 ? nearest_float16(value) : value;
  }
  template <class F>
  QK_INLINE F in_input_storage(F value) const {
    return format_.storage == Storage::kInput ? in_dtype(value, format_.input) : value;
  }
  template <class F>
  QK_INLINE F in_storage(F value) const {
    if (format_.storage == Storage::kE4M3) return Minifloats::e4m3().cast(value).value;
    return format_.storage == Storage::kFloat16 ? nearest_float16(value) : in_input_storage(value);
  }
};

// The parameters of these two are the block's range, and g.
class BlockFakeQuant : public Blocks {
 public:
  using In = float;

  QK_INLINE explicit BlockFakeQuant(const Options& o) : Blocks(o), bypass_(o.bypass) {}

  QK_INLINE Params<Scalar> prepare(float min, float max, float g) const {
    return choose<float>({min, max}, g);
  }

  template <class F>
  QK_INLINE auto operator()(F x, const auto& p) const {
    if (bypass_) return flagged(x, F(0.0f) == 0.0f);
    return from_quotient(quotient(x, p), p);
  }

  QK_INLINE auto from_quotient(auto t, const auto& p) const {
    const auto q = level(t, p);
    return flagged(restore(q.value, p), q.inside);
  }

 private:
  bool bypass_;
};

// NaN gets the code 0, unless the element has one for it.
class BlockQuant : public Blocks {
 public:
  using In = float;
  using Blocks::Blocks;

  QK_INLINE Params<Scalar> prepare(float min, float max, float g) const {
    return choose<float>({min, max}, g);
  }

  QK_INLINE auto operator()(auto x, const auto& p) const { return from_quotient(quotient(x, p), p); }

  template <class F>
  QK_INLINE auto from_quotient(F t, const auto& p) const {
    if (is_float_ && format_.ties == Ties::kAsRounding) return floats_.code_of(t, p.zero_point);
    const F q = level(t, p).value;
    return is_float_ ? floats_.code_of(q) : convert<int32_t>(select(q == q, q, F(0.0f)));
  }
};

class BlockDequant : public Blocks {
 public:
  using In = int32_t;
  using Blocks::Blocks;

  // A scale of 8 bits comes as its code.
  QK_INLINE Params<Scalar> prepare(float s, float offset, float g) const {
    if (format_.storage == Storage::kE8M0) s = s == 255 ? NAN : from_e8m0(int32_t(s));
    if (format_.storage == Storage::kE4M3) s = Minifloats::e4m3().value_of(int32_t(s));
    return {0, whole_scale(s, g), format_.offset == Offset::kZeroPoint ? offset : lowest_, 0, offset};
  }

  template <class I>
  QK_INLINE auto operator()(I code, const auto& p) const {
    return restore(is_float_ ? floats_.value_of(code) : convert<float>(code), p);
  }
};

// All of a format that the work on each element depends on. The fused kernels have a loop for each method
// that a named format uses, in float32 and bfloat16, and one more that tests the options as it runs.
struct Method {
  bool may_mask = false;
  bool is_float = false;
  Quotient quotient = Quotient::kDivide;
  Offset offset = Offset::kNone;
  Ties ties = Ties::kAsRounding;
  Rounding rounding = Rounding::kHalfEven;

  QK_INLINE bool matches(const Options& o, bool masks) const {
    return (may_mask || !masks) && is_float == o.is_float && quotient == o.format.quotient &&
           offset == o.format.offset && ties == o.format.ties && rounding == o.rounding;
  }

  // Restates what matches() found, as constants.
  QK_INLINE void assume(Options& o) const {
    o.is_float = is_float;
    o.format.quotient = quotient;
    o.format.offset = offset;
    o.format.ties = ties;
    o.rounding = rounding;
  }
};

inline constexpr int kNamedMethods = 9;

QK_INLINE constexpr Method named_method(int index) {
  constexpr Quotient kInInput = Quotient::kReciprocalInput, kGgml = Quotient::kGgml;
  constexpr Offset kNone = Offset::kNone;
  constexpr Method kMethods[kNamedMethods] = {
      {true, false, kInInput},                                               // int4_group
      {true, false, kInInput, Offset::kZeroPoint},                           // int8_token
      {false, false, Quotient::kDivide, Offset::kMid},                       // int4_weight_only
      {false, true, Quotient::kDivide},                                      // float8_row and nvfp4_ct
      {false, true, Quotient::kReciprocal},                                  // MX and nvfp4
      {false, true, Quotient::kReciprocal, kNone, Ties::kHalfDown},          // gguf_mxfp4
      {false, false, kGgml, kNone, Ties::kAsRounding, Rounding::kHalfAway},  // q8_0
      {false, false, kGgml, kNone, Ties::kAddHalf},                          // q4_0
      {false, false, kGgml, Offset::kMin, Ties::kAddHalf},                   // q4_1
  };
  return kMethods[index];
}

// Calls visit.operator()<index>() for each.
template <int kIndex = 0>
void for_each_named_method(auto visit) {
  visit.template operator()<kIndex>();
  if constexpr (kIndex + 1 < kNamedMethods) for_each_named_method<kIndex + 1>(visit);
}

}  // namespace qk
