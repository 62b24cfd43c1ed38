// AVX-512 F, DQ, BW and VL. cpu/vec.h says what each primitive must do.
#pragma once

#ifndef QK_EMULATED_INTRINSICS
// GCC 12 warns of the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define QK_REGISTER_BYTES 64
#include "cpu/isa/registers.h"

namespace qk::cpu::avx512 {

inline constexpr int kLanes = 32;

namespace isa {

// These instructions return their second operand if either is NaN.
QK_INLINE F32 at_least(F32 value, F32 bound) { return _mm512_max_ps(bound, value); }
QK_INLINE F64 at_least(F64 value, F64 bound) { return _mm512_max_pd(bound, value); }
QK_INLINE F32 at_most(F32 value, F32 bound) { return _mm512_min_ps(bound, value); }
QK_INLINE F64 at_most(F64 value, F64 bound) { return _mm512_min_pd(bound, value); }

template <Direction kDirection>
inline constexpr int kRoundControl = int(kDirection) | _MM_FROUND_NO_EXC;

template <Direction kDirection>
QK_INLINE F32 round(F32 value) {
  return _mm512_roundscale_ps(value, kRoundControl<kDirection>);
}
template <Direction kDirection>
QK_INLINE F64 round(F64 value) {
  return _mm512_roundscale_pd(value, kRoundControl<kDirection>);
}

QK_INLINE I32 nearest_int32(F32 value) { return I32(_mm512_cvtps_epi32(value)); }

QK_INLINE __m256i low(I32 value) { return _mm512_castsi512_si256(__m512i(value)); }
QK_INLINE __m256i high(I32 value) { return _mm512_extracti64x4_epi64(__m512i(value), 1); }
QK_INLINE I32 join(__m256i low, __m256i high) {
  return I32(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

QK_INLINE Halves<F64> widen(F32 value, double) {
  return {_mm512_cvtps_pd(__m256(low(I32(value)))), _mm512_cvtps_pd(__m256(high(I32(value))))};
}
QK_INLINE Halves<F64> widen(I32 value, double) {
  return {_mm512_cvtepi32_pd(low(value)), _mm512_cvtepi32_pd(high(value))};
}
QK_INLINE Halves<I64> widen(I32 value, int64_t) {
  return {I64(_mm512_cvtepi32_epi64(low(value))), I64(_mm512_cvtepi32_epi64(high(value)))};
}

QK_INLINE F32 narrow(F64 low, F64 high, float) {
  return F32(join(__m256i(_mm512_cvtpd_ps(low)), __m256i(_mm512_cvtpd_ps(high))));
}
QK_INLINE I32 narrow(F64 low, F64 high, int32_t) {
  return join(_mm512_cvttpd_epi32(low), _mm512_cvttpd_epi32(high));
}
QK_INLINE I32 narrow(I64 low, I64 high, int32_t) {
  return join(_mm512_cvtepi64_epi32(__m512i(low)), _mm512_cvtepi64_epi32(__m512i(high)));
}

QK_INLINE __m128i load16(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
QK_INLINE __m256i load32(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

QK_INLINE I32 load(const int8_t* from) { return I32(_mm512_cvtepi8_epi32(load16(from))); }
QK_INLINE I32 load(const uint8_t* from) { return I32(_mm512_cvtepu8_epi32(load16(from))); }
QK_INLINE I32 load(const int16_t* from) { return I32(_mm512_cvtepi16_epi32(load32(from))); }
QK_INLINE I32 load(const uint16_t* from) { return I32(_mm512_cvtepu16_epi32(load32(from))); }
QK_INLINE F32 load(const Float16* from) { return _mm512_cvtph_ps(load32(from)); }
QK_INLINE F32 load(const BFloat16* from) { return F32(load(&from->bits) << 16); }

// Packing works within each 128-bit quarter. This puts the eighths of its result back in order.
QK_INLINE __m512i unmix(__m512i packed) {
  return _mm512_permutexvar_epi64(__m512i(I64{0, 2, 4, 6, 1, 3, 5, 7}), packed);
}

QK_INLINE void store(uint8_t* to, const I32 (&v)[2]) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(v[0])));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 16), _mm512_cvtepi32_epi8(__m512i(v[1])));
}
template <class Byte>
QK_INLINE void store_clamped(Byte* to, const I32 (&v)[2], Byte lowest, Byte highest) {
  const auto words = Register<int16_t>(_mm512_packs_epi32(__m512i(v[0]), __m512i(v[1])));
  const auto ordered = unmix(__m512i(clamp_register<int16_t>(words, lowest, highest)));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi16_epi8(ordered));
}

QK_INLINE void store(uint16_t* to, const I32 (&v)[2]) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16(__m512i(v[0])));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 16), _mm512_cvtepi32_epi16(__m512i(v[1])));
}
QK_INLINE void store(BFloat16* to, const F32 (&v)[2]) {
  const __m512i apart =
      _mm512_broadcast_i32x4(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m512i first = _mm512_shuffle_epi8(__m512i(v[0]), apart),
                second = _mm512_shuffle_epi8(__m512i(v[1]), apart);
  const auto high = U16(_mm512_unpackhi_epi64(first, second));
  const U16 carry = U16(_mm512_subs_epu16(_mm512_unpacklo_epi64(first, second), __m512i(~high & 1))) >> 15;
  _mm512_storeu_si512(
      to, unmix(_mm512_max_epu16(_mm512_adds_epi16(__m512i(high), __m512i(carry)), __m512i(high))));
}
QK_INLINE void store(Float16* to, F32 value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

QK_INLINE void stream(float* to, F32 value) { _mm512_stream_ps(to, value); }
QK_INLINE void finish_streaming() { _mm_sfence(); }

QK_INLINE uint32_t to_bits(const I32 (&mask)[2]) {
  return _mm512_movepi16_mask(unmix(_mm512_packs_epi32(__m512i(mask[0]), __m512i(mask[1]))));
}

QK_INLINE I32 permute(I32 values, I32 indices) {
  return I32(_mm512_permutexvar_epi32(__m512i(indices), __m512i(values)));
}

// The widening product reads even lanes only. Bits 31..62 of each product are moved to where its lane was.
template <int32_t kNudge>
QK_INLINE I32 multiply_q31(I32 a, I32 b) {
  const auto odd = [](I32 v) { return _mm512_srli_epi64(__m512i(v), 32); };
  const I64 evens = I64(_mm512_mul_epi32(__m512i(a), __m512i(b))) + kNudge;
  const I64 odds = I64(_mm512_mul_epi32(odd(a), odd(b))) + kNudge;
  return I32(_mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(__m512i(evens), 31), __m512i(odds + odds)));
}

}  // namespace isa
}  // namespace qk::cpu::avx512

#include "cpu/vec.h"
