// AVX2 and F16C. cpu/vec.h says what each primitive must do.
#pragma once

#include <immintrin.h>

#define QK_REGISTER_BYTES 32
#include "cpu/isa/registers.h"

namespace qk::cpu::avx2 {

inline constexpr int kLanes = 32;

namespace isa {

// These instructions return their second operand if either is NaN.
QK_INLINE F32 at_least(F32 value, F32 bound) { return _mm256_max_ps(bound, value); }
QK_INLINE F64 at_least(F64 value, F64 bound) { return _mm256_max_pd(bound, value); }
QK_INLINE F32 at_most(F32 value, F32 bound) { return _mm256_min_ps(bound, value); }
QK_INLINE F64 at_most(F64 value, F64 bound) { return _mm256_min_pd(bound, value); }

template <Direction kDirection>
QK_INLINE F32 round(F32 value) {
  return _mm256_round_ps(value, int(kDirection) | _MM_FROUND_NO_EXC);
}
template <Direction kDirection>
QK_INLINE F64 round(F64 value) {
  return _mm256_round_pd(value, int(kDirection) | _MM_FROUND_NO_EXC);
}

QK_INLINE I32 nearest_int32(F32 value) { return I32(_mm256_cvtps_epi32(value)); }

QK_INLINE __m128i low(I32 value) { return _mm256_castsi256_si128(__m256i(value)); }
QK_INLINE __m128i high(I32 value) { return _mm256_extracti128_si256(__m256i(value), 1); }

QK_INLINE Halves<F64> widen(F32 value, double) {
  return {_mm256_cvtps_pd(__m128(low(I32(value)))), _mm256_cvtps_pd(__m128(high(I32(value))))};
}
QK_INLINE Halves<F64> widen(I32 value, double) {
  return {_mm256_cvtepi32_pd(low(value)), _mm256_cvtepi32_pd(high(value))};
}
QK_INLINE Halves<I64> widen(I32 value, int64_t) {
  return {I64(_mm256_cvtepi32_epi64(low(value))), I64(_mm256_cvtepi32_epi64(high(value)))};
}

QK_INLINE F32 narrow(F64 low, F64 high, float) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}
QK_INLINE I32 narrow(F64 low, F64 high, int32_t) {
  return I32(_mm256_set_m128i(_mm256_cvttpd_epi32(high), _mm256_cvttpd_epi32(low)));
}

// Packing works within each 128-bit half. This puts the four quarters of its result back in order.
QK_INLINE __m256i unmix(__m256i packed) { return _mm256_permute4x64_epi64(packed, 0b11'01'10'00); }

QK_INLINE I32 narrow(I64 low, I64 high, int32_t) {
  return I32(unmix(__m256i(_mm256_shuffle_ps(__m256(low), __m256(high), 0b10'00'10'00))));
}

QK_INLINE __m128i load8(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
QK_INLINE __m128i load16(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

QK_INLINE I32 load(const int8_t* from) { return I32(_mm256_cvtepi8_epi32(load8(from))); }
QK_INLINE I32 load(const uint8_t* from) { return I32(_mm256_cvtepu8_epi32(load8(from))); }
QK_INLINE I32 load(const int16_t* from) { return I32(_mm256_cvtepi16_epi32(load16(from))); }
QK_INLINE I32 load(const uint16_t* from) { return I32(_mm256_cvtepu16_epi32(load16(from))); }
QK_INLINE F32 load(const Float16* from) { return _mm256_cvtph_ps(load16(from)); }

// Loading the 16 bytes into both halves costs nothing, and leaves one shuffle to do. An index of -1 gives 0.
QK_INLINE F32 load(const BFloat16* from) {
  const I32 pairs = I32{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x0100FFFF;
  return F32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(from)), __m256i(pairs)));
}

QK_INLINE __m256i pack(I32 a, I32 b, int32_t kept_bits) {
  return _mm256_packus_epi32(__m256i(a & kept_bits), __m256i(b & kept_bits));
}

// The same for bytes, which have been packed twice.
QK_INLINE __m256i unmix_bytes(__m256i packed) {
  return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

QK_INLINE void store_packed(void* to, __m256i bytes) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), unmix_bytes(bytes));
}

template <class Byte>
QK_INLINE void store_clamped(Byte* to, const I32 (&v)[4], Byte lowest, Byte highest) {
  const __m256i a = _mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                b = _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3]));
  const __m256i bytes = std::is_signed_v<Byte> ? _mm256_packs_epi16(a, b) : _mm256_packus_epi16(a, b);
  store_packed(to, __m256i(clamp_register(Register<Byte>(bytes), lowest, highest)));
}

QK_INLINE void store(uint8_t* to, const I32 (&v)[4]) {
  store_packed(to, _mm256_packus_epi16(pack(v[0], v[1], 0xFF), pack(v[2], v[3], 0xFF)));
}
QK_INLINE void store(uint16_t* to, const I32 (&v)[4]) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), unmix(pack(v[0], v[1], 0xFFFF)));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 16), unmix(pack(v[2], v[3], 0xFFFF)));
}
QK_INLINE __m256i to_bfloat16(F32 a, F32 b) {
  const __m256i apart =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i first = _mm256_shuffle_epi8(__m256i(a), apart),
                second = _mm256_shuffle_epi8(__m256i(b), apart);
  const auto high = U16(_mm256_unpackhi_epi64(first, second));
  const U16 carry = U16(_mm256_subs_epu16(_mm256_unpacklo_epi64(first, second), __m256i(~high & 1))) >> 15;
  return unmix(_mm256_max_epu16(_mm256_adds_epi16(__m256i(high), __m256i(carry)), __m256i(high)));
}
QK_INLINE void store(BFloat16* to, const F32 (&v)[4]) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), to_bfloat16(v[0], v[1]));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 16), to_bfloat16(v[2], v[3]));
}
QK_INLINE void store(Float16* to, F32 value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

QK_INLINE void stream(float* to, F32 value) { _mm256_stream_ps(to, value); }
QK_INLINE void finish_streaming() { _mm_sfence(); }

QK_INLINE uint32_t to_bits(const I32 (&mask)[4]) {
  const __m256i a = _mm256_packs_epi32(__m256i(mask[0]), __m256i(mask[1])),
                b = _mm256_packs_epi32(__m256i(mask[2]), __m256i(mask[3]));
  return _mm256_movemask_epi8(unmix_bytes(_mm256_packs_epi16(a, b)));
}

QK_INLINE I32 permute(I32 values, I32 indices) {
  return I32(_mm256_permutevar8x32_epi32(__m256i(values), __m256i(indices)));
}

// The widening product reads even lanes only. Bits 31..62 of each product are moved to where its lane was.
template <int32_t kNudge>
QK_INLINE I32 multiply_q31(I32 a, I32 b) {
  const auto odd = [](I32 v) { return _mm256_shuffle_epi32(__m256i(v), 0b11'11'01'01); };
  const I64 evens = I64(_mm256_mul_epi32(__m256i(a), __m256i(b))) + kNudge;
  const I64 odds = I64(_mm256_mul_epi32(odd(a), odd(b))) + kNudge;
  return I32(_mm256_blend_epi32(_mm256_srli_epi64(__m256i(evens), 31), __m256i(odds + odds), 0b1010'1010));
}

}  // namespace isa
}  // namespace qk::cpu::avx2

#include "cpu/vec.h"
