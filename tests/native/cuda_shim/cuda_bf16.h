#pragma once

#include <array>

#include "core/float16.h"
#include "cuda_runtime.h"

struct __nv_bfloat16 {
  uint16_t bits;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  return {static_cast<uint16_t>(qk::to_bfloat16(value))};
}
inline std::array<__nv_bfloat16, 2> __floats2bfloat162_rn(float low, float high) {
  return {__float2bfloat16_rn(low), __float2bfloat16_rn(high)};
}
