// The choices that make up a block format, beside its element type. docs/reference/formats.md defines each.
#pragma once

#include "core/dtype.h"

namespace qk {

enum class Rule : uint8_t {
  kAbsmax,
  kSignedMax,
  kRange,
  kRange0,
  kPow2Floor,
  kPow2Ceil,
  kPow2Even,
  kPow2Rceil
};
enum class Storage : uint8_t { kFloat32, kInput, kFloat16, kE8M0, kE4M3 };
enum class Offset : uint8_t { kNone, kZeroPoint, kMin, kMid };
enum class Quotient : uint8_t { kDivide, kReciprocal, kReciprocalInput, kGgml };
enum class TensorScale : uint8_t { kNone, kMultiplier, kDivisor };

// The two roundings that only formats have. Every other is a Rounding.
enum class Ties : uint8_t { kAsRounding, kAddHalf, kHalfDown };

struct FormatOptions {
  Rule rule = Rule::kAbsmax;
  Storage storage = Storage::kFloat32;
  Offset offset = Offset::kNone;
  Quotient quotient = Quotient::kDivide;
  TensorScale tensor_scale = TensorScale::kNone;
  Ties ties = Ties::kAsRounding;
  DType input = DType::kNone;
  float divisor = 1;
  float min_scale = -INFINITY;
  // A pow2 rule adds `carry` to amax's bits, which moves the exponent up wherever the rule would.
  int32_t carry = 0, top_exponent = 0;

  QK_INLINE bool is_pow2() const { return rule >= Rule::kPow2Floor; }
  // Otherwise the rule asks only for the greatest magnitude.
  QK_INLINE bool needs_both_ends() const { return rule != Rule::kAbsmax && !is_pow2(); }
  // Whether x is counted from the block's least value.
  QK_INLINE bool shifts() const { return offset >= Offset::kMin; }
};

}  // namespace qk
