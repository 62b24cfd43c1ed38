// The combinations that get a loop of their own, with dtypes and options known to the compiler. Every other
// call shares one loop for its formula, which is just as vectorized, and branches on them once a step.
#pragma once

#include "core/formula.h"

namespace qk::cpu {

struct Case {
  DType in = DType::kNone;  // kNone: nothing is known
  DType out = DType::kNone;
  Rounding rounding = Rounding::kHalfEven;
  Arithmetic arithmetic = Arithmetic::kFloat32;
  bool no_offset = false;
  bool small_ratio = false;
  bool divide = false;
  bool relu = false;
  bool clamps = false;
  bool mask = false;
  bool wraps = false;
  bool looks_up = false;  // see Schedule::looks_up

  QK_INLINE bool matches(const Job& job, bool job_looks_up) const {
    const Options& o = job.options;
    const Streams& s = job.streams;
    return in == s.in_dtype && out == s.out_dtype && rounding == o.rounding && arithmetic == o.arithmetic &&
           no_offset == o.no_offset && small_ratio == o.small_ratio && divide == o.divide && relu == o.relu &&
           clamps == o.clamps && !o.bypass && mask == (s.mask != nullptr) && overflow() == o.overflow &&
           looks_up == job_looks_up;
  }

  constexpr Overflow overflow() const { return wraps ? Overflow::kWrap : Overflow::kClamp; }

  // Restates what matches() found, as constants.
  QK_INLINE void assume(Options& o, Streams& s) const {
    if (in == DType::kNone) return;
    s.in_dtype = in;
    s.out_dtype = out;
    s.half_block = HalfBlock::kNo;
    o.rounding = rounding;
    o.arithmetic = arithmetic;
    o.no_offset = no_offset;
    o.small_ratio = small_ratio;
    o.divide = divide;
    o.relu = relu;
    o.clamps = clamps;
    o.bypass = false;
    o.overflow = overflow();
    if (mask != (s.mask != nullptr)) __builtin_unreachable();
  }

  // The same case, with one flag set.
  constexpr Case with(bool Case::* flag) const {
    Case result = *this;
    result.*flag = true;
    return result;
  }
};

template <Case... kCases>
struct Cases {
  // Each of these with the flag clear, and with it set.
  template <bool Case::* kFlag>
  constexpr Cases<kCases..., kCases.with(kFlag)...> either() const {
    return {};
  }
  template <bool Case::* kFlag>
  constexpr Cases<kCases.with(kFlag)...> with() const {
    return {};
  }
};

template <Case... kLeft, Case... kRight>
constexpr Cases<kLeft..., kRight...> operator+(Cases<kLeft...>, Cases<kRight...>) {
  return {};
}

namespace hot {
using enum DType;

template <DType... kDTypes>
inline constexpr Cases<Case{kDTypes, kDTypes}...> kSameDType;

// As the Quantizer calls fake_quant.
inline constexpr auto kDivided = kSameDType<kFloat32, kBFloat16>.with<&Case::divide>();
inline constexpr auto kActivated = kDivided.with<&Case::relu>() + kDivided.with<&Case::clamps>();

template <DType kIn, auto... kOptions>
inline constexpr Cases<Case{kIn, kInt8, kOptions...}, Case{kIn, kUInt8, kOptions...}> kToBytes;

template <Arithmetic kArithmetic, Rounding... kRoundings>
inline constexpr auto kAccumulators = (kToBytes<kInt32, kRoundings, kArithmetic> + ...)
                                          .template either<&Case::no_offset>()
                                          .template either<&Case::small_ratio>();

template <class Formula>
inline constexpr Cases<> kCases;

template <>
inline constexpr auto kCases<FakeQuant<Integers<float>>> =
    (kSameDType<kFloat32, kBFloat16, kFloat16>.either<&Case::divide>() + kActivated +
     kSameDType<kFloat32>.either<&Case::divide>().with<&Case::looks_up>())
        .either<&Case::mask>();

template <>
inline constexpr auto kCases<FakeQuantWithCodes<Integers<float>>> =
    (kSameDType<kFloat32, kBFloat16> + kDivided + kActivated).with<&Case::mask>();

template <>
inline constexpr auto kCases<Decode<Integers<float>>> =
    Cases<Case{kUInt8, kFloat32}, Case{kUInt8, kBFloat16}>{}.with<&Case::mask>();

template <>
inline constexpr auto kCases<FoldedFakeQuant<Integers<float>>> =
    kSameDType<kFloat32>.with<&Case::divide>().either<&Case::mask>();

template <>
inline constexpr auto kCases<StraightThrough<int32_t>> = kSameDType<kInt32, kInt16>.with<&Case::mask>();

template <>
inline constexpr auto kCases<Lsq<Integers<float>>> = kSameDType<kFloat32>.either<&Case::divide>();

template <>
inline constexpr auto kCases<Quant<Integers<float>, false>> =
    (kToBytes<kFloat32> + kToBytes<kBFloat16> + kToBytes<kFloat16> +
     Cases<Case{kFloat32, kInt8}>{}.with<&Case::looks_up>())
        .either<&Case::divide>();

template <>
inline constexpr auto kCases<Dequant<Integers<float>, int32_t>> =
    Cases<Case{kInt8, kFloat32}>{}.either<&Case::looks_up>() +
    Cases<Case{kUInt8, kFloat32}, Case{kInt8, kBFloat16}>{};

template <>
inline constexpr auto kCases<Requant<FloatRatio<float>, false>> =
    kAccumulators<Arithmetic::kFloat32, Rounding::kHalfEven>;

template <>
inline constexpr auto kCases<Requant<FloatRatio<float>, true>> =
    kCases<Requant<FloatRatio<float>, false>>.with<&Case::wraps>();

template <>
inline constexpr auto kCases<Requant<FloatRatio<double>, false>> =
    kAccumulators<Arithmetic::kFloat64, Rounding::kHalfAway>;

template <>
inline constexpr auto kCases<Requant<FixedPoint32, false>> =
    kAccumulators<Arithmetic::kFixed, Rounding::kHalfUp> +
    kAccumulators<Arithmetic::kFixedDouble, Rounding::kHalfAway, Rounding::kHalfUp>;

}  // namespace hot
}  // namespace qk::cpu
