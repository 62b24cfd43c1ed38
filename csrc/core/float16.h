// The two 16-bit float formats, held as bits in the low half of an int32. Both round to nearest even.
// Vector ISAs and GPUs have their own conversions for a tensor's elements.
#pragma once

#include "core/lanes.h"

namespace qk {

QK_INLINE float from_bfloat16(int32_t bits) { return reinterpret<float>(bits << 16); }

QK_INLINE int32_t to_bfloat16(float value) {
  const auto bits = reinterpret<uint32_t>(value);
  // Adding just under one half, plus the last bit kept, carries exactly when nearest-even rounds up.
  const auto rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  return reinterpret<int32_t>(value == value ? rounded : 0x7FC0u);
}

QK_INLINE float from_float16(int32_t bits) {
  const int32_t magnitude = bits & 0x7FFF;
  const int32_t rebias = (magnitude >= 0x7C00 ? 255 - 31 : 127 - 15) << 23;
  const float normal = reinterpret<float>((magnitude << 13) + rebias);
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24f;
  return reinterpret<float>(reinterpret<int32_t>(magnitude < 0x0400 ? subnormal : normal) |
                            ((bits & 0x8000) << 16));
}

// Takes a double, so that a float64 scale is rounded once.
QK_INLINE int32_t to_float16(double value) {
  const int32_t sign = static_cast<int32_t>(reinterpret<uint64_t>(value) >> 48) & 0x8000;
  const double magnitude = std::fabs(value);
  if (value != value) return 0x7E00;
  if (magnitude >= 65520.0) return sign | 0x7C00;
  // Count the magnitude in units of its last place, 2^(exponent - 10). The count's leading one, and any
  // carry from rounding, add themselves to the exponent field.
  const int64_t exponent = at_least((reinterpret<int64_t>(magnitude) >> 52) - 1023, int64_t{-14});
  const double units = nearest_even(magnitude * reinterpret<double>((1023 + 10 - exponent) << 52));
  return sign | (static_cast<int32_t>((exponent + 14) << 10) + static_cast<int32_t>(units));
}

// The nearest value of each, still in float32.
QK_INLINE float nearest_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value), "f"(0.0f));
  return reinterpret<float>(pair);
#else
  return from_bfloat16(to_bfloat16(value));
#endif
}
QK_INLINE float nearest_float16(float value) {
#ifdef __CUDA_ARCH__
  asm("{.reg .f16 half; cvt.rn.f16.f32 half, %0; cvt.f32.f16 %0, half;}" : "+f"(value));
  return value;
#else
  return from_float16(to_float16(value));
#endif
}

}  // namespace qk
