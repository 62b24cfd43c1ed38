// AArch64's Advanced SIMD. cpu/vec.h says what each primitive must do.
#pragma once

#include <arm_neon.h>

#define QK_REGISTER_BYTES 16
#include "cpu/isa/registers.h"

namespace qk::cpu::neon {

inline constexpr int kLanes = 16;

namespace isa {

// These instructions return NaN if either operand is.
QK_INLINE F32 at_least(F32 value, F32 bound) { return vmaxq_f32(value, bound); }
QK_INLINE F64 at_least(F64 value, F64 bound) { return vmaxq_f64(value, bound); }
QK_INLINE F32 at_most(F32 value, F32 bound) { return vminq_f32(value, bound); }
QK_INLINE F64 at_most(F64 value, F64 bound) { return vminq_f64(value, bound); }

template <Direction kDirection>
QK_INLINE F32 round(F32 value) {
  if (kDirection == Direction::kDown) return vrndmq_f32(value);
  if (kDirection == Direction::kUp) return vrndpq_f32(value);
  if (kDirection == Direction::kTowardZero) return vrndq_f32(value);
  return vrndnq_f32(value);
}
template <Direction kDirection>
QK_INLINE F64 round(F64 value) {
  if (kDirection == Direction::kDown) return vrndmq_f64(value);
  if (kDirection == Direction::kUp) return vrndpq_f64(value);
  if (kDirection == Direction::kTowardZero) return vrndq_f64(value);
  return vrndnq_f64(value);
}

QK_INLINE I32 nearest_int32(F32 value) { return vcvtnq_s32_f32(value); }

QK_INLINE Halves<F64> widen(F32 value, double) {
  return {vcvt_f64_f32(vget_low_f32(value)), vcvt_high_f64_f32(value)};
}
QK_INLINE Halves<I64> widen(I32 value, int64_t) {
  return {vmovl_s32(vget_low_s32(value)), vmovl_high_s32(value)};
}
QK_INLINE Halves<F64> widen(I32 value, double) {
  const Halves<I64> wide = widen(value, int64_t{});
  return {vcvtq_f64_s64(wide.low), vcvtq_f64_s64(wide.high)};
}

QK_INLINE F32 narrow(F64 low, F64 high, float) { return vcvt_high_f32_f64(vcvt_f32_f64(low), high); }
QK_INLINE I32 narrow(I64 low, I64 high, int32_t) { return vuzp1q_s32(int32x4_t(low), int32x4_t(high)); }
QK_INLINE I32 narrow(F64 low, F64 high, int32_t) {
  return narrow(I64(vcvtq_s64_f64(low)), I64(vcvtq_s64_f64(high)), int32_t{});
}

// Exactly four bytes: the narrowest vector load would read eight.
QK_INLINE uint32x2_t load4(const void* from) {
  uint32_t bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return vdup_n_u32(bytes);
}

QK_INLINE I32 load(const int8_t* from) { return vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(load4(from))))); }
QK_INLINE I32 load(const uint8_t* from) {
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(load4(from))))));
}
QK_INLINE I32 load(const int16_t* from) { return vmovl_s16(vld1_s16(from)); }
QK_INLINE I32 load(const uint16_t* from) { return I32(vmovl_u16(vld1_u16(from))); }
QK_INLINE F32 load(const Float16* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }
QK_INLINE F32 load(const BFloat16* from) { return F32(vshll_n_u16(vld1_u16(&from->bits), 16)); }

template <class Byte>
QK_INLINE void store_clamped(Byte* to, const I32 (&v)[4], Byte lowest, Byte highest) {
  const int16x8_t a = vqmovn_high_s32(vqmovn_s32(v[0]), v[1]), b = vqmovn_high_s32(vqmovn_s32(v[2]), v[3]);
  const auto bytes = std::is_signed_v<Byte> ? Register<Byte>(vqmovn_high_s16(vqmovn_s16(a), b))
                                            : Register<Byte>(vqmovun_high_s16(vqmovun_s16(a), b));
  vst1q_u8(reinterpret_cast<uint8_t*>(to), uint8x16_t(clamp_register(bytes, lowest, highest)));
}

QK_INLINE uint16x8_t pack(I32 a, I32 b) { return vuzp1q_u16(uint16x8_t(a), uint16x8_t(b)); }

QK_INLINE void store(uint8_t* to, const I32 (&v)[4]) {
  vst1q_u8(to, vuzp1q_u8(uint8x16_t(pack(v[0], v[1])), uint8x16_t(pack(v[2], v[3]))));
}
QK_INLINE void store(uint16_t* to, const I32 (&v)[4]) {
  vst1q_u16(to, pack(v[0], v[1]));
  vst1q_u16(to + 8, pack(v[2], v[3]));
}
QK_INLINE U16 to_bfloat16(F32 a, F32 b) {
  const U16 high = vuzp2q_u16(uint16x8_t(a), uint16x8_t(b));
  const U16 carry = vqsubq_u16(pack(I32(a), I32(b)), ~high & 1) >> 15;
  return vmaxq_u16(U16(vqaddq_s16(int16x8_t(high), int16x8_t(carry))), high);
}
QK_INLINE void store(BFloat16* to, const F32 (&v)[4]) {
  vst1q_u16(&to[0].bits, to_bfloat16(v[0], v[1]));
  vst1q_u16(&to[8].bits, to_bfloat16(v[2], v[3]));
}
QK_INLINE void store(Float16* to, F32 value) {
  vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

// Arm's cores notice a run of whole lines by themselves.
QK_INLINE void stream(float* to, F32 value) { vst1q_f32(to, value); }
QK_INLINE void finish_streaming() {}

QK_INLINE uint32_t to_bits(const I32 (&mask)[4]) {
  const U16 bit = {1, 2, 4, 8, 16, 32, 64, 128};
  return vaddvq_u16((pack(mask[0], mask[1]) & bit) | (pack(mask[2], mask[3]) & (bit << 8)));
}

// The table lookup moves bytes, so lane i asks for bytes 4i to 4i + 3.
QK_INLINE I32 permute(I32 values, I32 indices) {
  return I32(vqtbl1q_u8(uint8x16_t(values), uint8x16_t(indices * 0x04040404 + 0x03020100)));
}

// The doubling high multiplies saturate only for -2^31 * -2^31, and b is never negative.
template <int32_t kNudge>
QK_INLINE I32 multiply_q31(I32 a, I32 b) {
  return kNudge == 0 ? vqdmulhq_s32(a, b) : vqrdmulhq_s32(a, b);
}

}  // namespace isa
}  // namespace qk::cpu::neon

#include "cpu/vec.h"
