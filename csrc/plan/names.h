// The names that users give to options.
#pragma once

#include <string_view>

#include "core/job.h"

namespace qk {

template <class Value>
struct Named {
  std::string_view name;
  Value value;
};

// Python's back ends have a kernel of each name.
inline constexpr Named<Op> kKernels[] = {
    {"requant", Op::kRequant},
    {"quant", Op::kQuant},
    {"dequant", Op::kDequant},
    {"fake_quant", Op::kFakeQuant},
    {"decode", Op::kDecode},
    {"straight_through", Op::kStraightThrough},
    {"lsq", Op::kLsq},
    {"fold_gradients", Op::kFoldGradients},
    {"observe", Op::kObserve},
    {"cast_deq", Op::kCastDeq},
    {"cast_half", Op::kCastHalf},
    {"add_deq_relu", Op::kAddDeqRelu},
    {"tensor_scale", Op::kTensorScale},
    {"block_fake_quant", Op::kBlockFakeQuant},
    {"block_quant", Op::kBlockQuant},
    {"block_dequant", Op::kBlockDequant},
    {"pack", Op::kPack},
    {"unpack", Op::kUnpack},
};

inline constexpr Named<Rounding> kRoundings[] = {
    {"half_even", Rounding::kHalfEven},
    {"half_away", Rounding::kHalfAway},
    {"half_up", Rounding::kHalfUp},
    {"toward_zero", Rounding::kTowardZero},
    {"floor", Rounding::kFloor},
    {"ceil", Rounding::kCeil},
    // MLIR's quant.reqcast, with the meanings that TVM gives them.
    {"TONEAREST", Rounding::kHalfAway},
    {"UPWARD", Rounding::kHalfUp},
    // Ascend C.
    {"CAST_RINT", Rounding::kHalfEven},
    {"CAST_ROUND", Rounding::kHalfAway},
    {"CAST_TRUNC", Rounding::kTowardZero},
    {"CAST_FLOOR", Rounding::kFloor},
    {"CAST_CEIL", Rounding::kCeil},
};

inline constexpr Named<Arithmetic> kArithmetics[] = {
    {"float32", Arithmetic::kFloat32}, {"float64", Arithmetic::kFloat64},
    {"fixed", Arithmetic::kFixed},     {"fixed_double", Arithmetic::kFixedDouble},
    {"qdq", Arithmetic::kQdq},         {"mlir", Arithmetic::kMlir},
    {"ascend", Arithmetic::kAscend},
};

inline constexpr Named<Overflow> kOverflows[] = {{"wrap", Overflow::kWrap}, {"raise", Overflow::kRaise}};

inline constexpr Named<Update> kUpdates[] = {
    {"extremes", Update::kExtremes},
    {"average", Update::kAverage},
    {"blend", Update::kBlend},
    {"latest", Update::kLatest},
};

// As torch spells them.
inline constexpr Named<DType> kDTypes[] = {
    {"int8", DType::kInt8},
    {"uint8", DType::kUInt8},
    {"int16", DType::kInt16},
    {"uint16", DType::kUInt16},
    {"int32", DType::kInt32},
    {"uint32", DType::kUInt32},
    {"int64", DType::kInt64},
    {"uint64", DType::kUInt64},
    {"float16", DType::kFloat16},
    {"bfloat16", DType::kBFloat16},
    {"float32", DType::kFloat32},
    {"float64", DType::kFloat64},
    {"bool", DType::kBool},
    {"complex64", DType::kComplex64},
    {"complex128", DType::kComplex128},
    {"float8_e4m3fn", DType::kFloat8E4M3},
    {"float8_e5m2", DType::kFloat8E5M2},
    {"float8_e8m0fnu", DType::kFloat8E8M0},
    {"unsupported", DType::kOther},
};

// A value's first name is its main one.
template <class Value, size_t kCount>
constexpr std::string_view name_of(Value value, const Named<Value> (&table)[kCount]) {
  for (const Named<Value>& entry : table) {
    if (entry.value == value) return entry.name;
  }
  return "none";
}

}  // namespace qk
