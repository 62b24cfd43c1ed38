// AVX-512 through SIMDe, so that csrc/cpu/isa/avx512.h can be tested on a processor with only AVX2.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "core/float16.h"

// SIMDe 0.7 lacks these conversions. Each acts on every element alone, as Intel's guide defines it.
template <class Result, class To, class From, class Vector, class Convert>
Result convert_each(Vector vector, Convert convert) {
  constexpr int kCount = sizeof(Vector) / sizeof(From);
  From from[kCount];
  To to[kCount];
  __builtin_memcpy(from, &vector, sizeof from);
  for (int i = 0; i < kCount; ++i) to[i] = static_cast<To>(convert(from[i]));
  Result result;
  static_assert(sizeof result == sizeof to);
  __builtin_memcpy(&result, to, sizeof to);
  return result;
}

#define QK_CONVERT(Result, To, From, vector, expression) \
  convert_each<simde__m##Result, To, From>(vector, [](From element) { return expression; })

#define _mm512_cvtepi8_epi32(v) QK_CONVERT(512i, int32_t, int8_t, v, element)
#define _mm512_cvtepu8_epi32(v) QK_CONVERT(512i, int32_t, uint8_t, v, element)
#define _mm512_cvtepi16_epi32(v) QK_CONVERT(512i, int32_t, int16_t, v, element)
#define _mm512_cvtepu16_epi32(v) QK_CONVERT(512i, int32_t, uint16_t, v, element)
#define _mm512_cvtepi32_epi64(v) QK_CONVERT(512i, int64_t, int32_t, v, element)
#define _mm512_cvtepi32_epi8(v) QK_CONVERT(128i, int8_t, int32_t, v, element)
#define _mm512_cvtepi32_epi16(v) QK_CONVERT(256i, int16_t, int32_t, v, element)
#define _mm512_cvtepi32_pd(v) QK_CONVERT(512d, double, int32_t, v, element)
#define _mm512_cvttpd_epi32(v) QK_CONVERT(256i, int32_t, double, v, element)
#define _mm512_cvtps_epi32(v) QK_CONVERT(512i, int32_t, float, v, std::rint(element))
#define _mm512_cvtps_pd(v) QK_CONVERT(512d, double, float, v, element)
#define _mm512_cvtpd_ps(v) QK_CONVERT(256, float, double, v, element)
#define _mm512_cvtph_ps(v) QK_CONVERT(512, float, uint16_t, v, qk::from_float16(element))
#define _mm512_cvtps_ph(v, mode) QK_CONVERT(256i, uint16_t, float, v, qk::to_float16(element))

#define _mm512_stream_ps _mm512_storeu_ps
