// Element types: the sets of codes that quantized tensors hold.
//
// An ElementType is the value, which ops take by name and Python reads from the table here. A class such as
// Integers is the arithmetic of a family of them, and quant, dequant and fake_quant are templates over it.
// minifloat.h has the table of the floats.
#pragma once

#include <string_view>

#include "core/dtype.h"
#include "core/level.h"

namespace qk {

struct ElementType {
  std::string_view name;  // as torch spells the dtype
  int bits;
  bool is_signed;
  DType storage;  // of a tensor that holds one code in each element

  constexpr int64_t lowest() const { return is_signed ? -(int64_t{1} << (bits - 1)) : 0; }
  constexpr int64_t highest() const { return lowest() + (int64_t{1} << bits) - 1; }
};

// clang-format off
inline constexpr ElementType kElementTypes[] = {
    {"int1", 1, true, DType::kInt8},    {"uint1", 1, false, DType::kUInt8},
    {"int2", 2, true, DType::kInt8},    {"uint2", 2, false, DType::kUInt8},
    {"int3", 3, true, DType::kInt8},    {"uint3", 3, false, DType::kUInt8},
    {"int4", 4, true, DType::kInt8},    {"uint4", 4, false, DType::kUInt8},
    {"int5", 5, true, DType::kInt8},    {"uint5", 5, false, DType::kUInt8},
    {"int6", 6, true, DType::kInt8},    {"uint6", 6, false, DType::kUInt8},
    {"int7", 7, true, DType::kInt8},    {"uint7", 7, false, DType::kUInt8},
    {"int8", 8, true, DType::kInt8},    {"uint8", 8, false, DType::kUInt8},
    {"int16", 16, true, DType::kInt16}, {"uint16", 16, false, DType::kUInt16},
    {"int32", 32, true, DType::kInt32},
};
// clang-format on

constexpr const ElementType* find_element_type(std::string_view name) {
  for (const ElementType& element : kElementTypes) {
    if (element.name == name) return &element;
  }
  return nullptr;
}

// The integers from quant_min to quant_max. With t = x / scale in `Float`, t has the code
//   q = clamp(R(t) + zero_point)
// and that code stands for q - zero_point steps of the scale.
template <class Float>
class Integers {
 public:
  using Real = Float;

  QK_INLINE explicit Integers(const Options& o)
      : rounding_(o.rounding), quant_min_(o.quant_min), quant_max_(o.quant_max) {}

  QK_INLINE bool is_half_even() const { return rounding_ == Rounding::kHalfEven; }

  // The zero point as encode() takes it.
  template <bool kWide>
  static QK_INLINE int32_t prepare(int32_t zero_point) {
    return kWide ? zero_point : less_bias(zero_point);
  }

  // q. A wide call forms the sum in double: one that must be rounded there lies beyond the bounds before and
  // after.
  template <bool kWide, class F, class I>
  QK_INLINE auto encode(F t, I zero_point) const {
    t = select(t == t, t, F(Real(0)));
    if constexpr (kWide) {
      const auto level = convert<double>(round(t, rounding_)) + convert<double>(zero_point);
      return convert<int32_t>(clamp(level, double(quant_min_), double(quant_max_)));
    } else {
      return Unclamped<I>{add_rounded(t, rounding_, zero_point), quant_min_, quant_max_};
    }
  }

  // q - zero_point, formed in the zero point's type, which must hold it exactly.
  template <class Difference>
  QK_INLINE auto decode(auto q, Difference zero_point) const {
    return convert<Real>(convert<Lane<Difference>>(q) - zero_point);
  }

  // decode(encode(t)) without leaving floats, flagged where the clamp changed nothing. Going through q, and
  // not clamping R(t) itself, turns -0 into the +0 that an integer would give.
  template <class F>
  QK_INLINE auto round_trip(F t, F zero_point) const {
    const F level = round(t, rounding_) + zero_point;
    const F clamped = clamp(level, lowest_, highest_);
    return flagged(clamped - zero_point, clamped == level);
  }

  // q - quant_min, from what round_trip gave. NaN gets 0.
  template <class F>
  QK_INLINE auto ordinal(F steps, F zero_point) const {
    return convert<int32_t>(select(steps == steps, steps + (zero_point - lowest_), F(Real(0))));
  }

 private:
  Rounding rounding_;
  int32_t quant_min_, quant_max_;
  Real lowest_ = Real(quant_min_), highest_ = Real(quant_max_);
};

// The same for floats of 8 bits or fewer. They have no zero point, and always round to nearest even.
class Floats : Minifloats {
 public:
  using Real = float;

  QK_INLINE explicit Floats(const Options& o) : Minifloats(o.minifloat) {}

  template <bool>
  static QK_INLINE int32_t prepare(int32_t) {
    return 0;
  }
  template <bool>
  QK_INLINE auto encode(auto t, auto) const {
    return code_of(t);
  }
  QK_INLINE auto decode(auto code, auto) const { return value_of(code); }
  QK_INLINE auto round_trip(auto t, auto) const { return cast(t); }
};

}  // namespace qk
