// The dtypes of tensors, and how to read one element of any of them.
#pragma once

#include "core/float16.h"

namespace qk {

enum class DType : uint8_t {
  kNone,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  // Kernels read and write these as bytes.
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,
  // No op takes the rest. They are here so that an error can name them.
  kBool,
  kComplex64,
  kComplex128,
  kOther,
};

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Calls `visit` with a value of the C++ type that holds `dtype`, which is an integer or a float.
template <class Visitor>
QK_INLINE decltype(auto) visit_dtype(DType dtype, Visitor&& visit) {
  // clang-format off
  switch (dtype) {
    case DType::kInt8: return visit(int8_t{});
    case DType::kUInt8: return visit(uint8_t{});
    case DType::kInt16: return visit(int16_t{});
    case DType::kUInt16: return visit(uint16_t{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kUInt32: return visit(uint32_t{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kUInt64: return visit(uint64_t{});
    case DType::kFloat16: return visit(Float16{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kFloat32: return visit(float{});
    default: return visit(double{});
  }
  // clang-format on
}

QK_INLINE bool is_float8(DType dtype) { return dtype >= DType::kFloat8E4M3 && dtype <= DType::kFloat8E8M0; }
QK_INLINE DType as_kernels_see(DType dtype) { return is_float8(dtype) ? DType::kUInt8 : dtype; }

QK_INLINE int size_of(DType dtype) {
  dtype = as_kernels_see(dtype);
  return dtype == DType::kNone ? 0 : visit_dtype(dtype, [](auto value) { return int{sizeof value}; });
}

QK_INLINE float number(Float16 stored) { return from_float16(stored.bits); }
QK_INLINE float number(BFloat16 stored) { return from_bfloat16(int32_t{stored.bits}); }
template <Number T>
QK_INLINE T number(T stored) {
  return stored;
}

// A parameter as the type that a formula wants. A float zero point is rounded to even.
template <Number To, class Stored>
QK_INLINE To parameter_cast(Stored stored) {
  const auto value = number(stored);
  if constexpr (std::is_same_v<To, int32_t> && std::is_floating_point_v<decltype(value)>) {
    return value == value ? saturate_int32(nearest_even(value)) : 0;
  } else {
    return static_cast<To>(value);
  }
}

template <Number To>
QK_INLINE To read_parameter(const void* data, DType dtype, int64_t index) {
  return visit_dtype(dtype, [&]<class Stored>(Stored) {
    return parameter_cast<To>(static_cast<const Stored*>(data)[index]);
  });
}

}  // namespace qk
