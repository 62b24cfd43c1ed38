#pragma once

#include <array>

#include "core/float16.h"
#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half value) { return value.bits; }
inline float __half2float(__half value) { return qk::from_float16(value.bits); }
inline __half __float2half_rn(float value) { return {static_cast<uint16_t>(qk::to_float16(value))}; }
inline std::array<__half, 2> __floats2half2_rn(float low, float high) {
  return {__float2half_rn(low), __float2half_rn(high)};
}
