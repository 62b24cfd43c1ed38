// The fallback for any processor: one lane, with core/lanes.h's primitives and cpu/vec.h's loads and stores.
#pragma once

#include "core/dtype.h"

namespace qk::cpu::scalar {

inline constexpr int kLanes = 1;

template <class T>
using Vec = T;
template <class T>
using Register = T;

template <class Stored>
QK_INLINE auto load(const Stored* from) {
  return +number(*from);  // unary plus widens the small integers
}

template <Number Stored, Number T>
QK_INLINE void store(Stored* to, T value) {
  *to = static_cast<Stored>(value);
}
QK_INLINE void store(Float16* to, float value) { to->bits = static_cast<uint16_t>(to_float16(value)); }
QK_INLINE void store(BFloat16* to, float value) { to->bits = static_cast<uint16_t>(to_bfloat16(value)); }

template <class Byte>
QK_INLINE void store_clamped(Byte* to, int32_t value, Byte lowest, Byte highest) {
  store(to, clamp(value, int32_t{lowest}, int32_t{highest}));
}

QK_INLINE void stream(float* to, float value) { *to = value; }
QK_INLINE void finish_streaming() {}

QK_INLINE uint32_t to_bits(bool mask) { return mask; }

template <class T>
QK_INLINE T fold(T value, auto) {
  return value;
}

template <int, class T>
QK_INLINE void fold_parts(T value, T* to, auto) {
  *to = value;
}
template <class T>
QK_INLINE T fold_each(const T* from, auto) {
  return *from;
}
template <int, class T>
QK_INLINE T spread(const T* values) {
  return *values;
}

template <bool, class T>
QK_INLINE T look_up(const T* table, const int32_t* indices) {
  return table[*indices];
}

}  // namespace qk::cpu::scalar
