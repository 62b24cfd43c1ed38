// Lanes to and from a job's streams, by dtype. Each switch folds away in a loop that knows its dtypes.
#pragma once

#include <array>

#include "core/job.h"
#include "core/level.h"

namespace qk::cpu::QK_ISA {

template <class T>
QK_INLINE Vec<T> load_input(const void* data, DType dtype, int64_t at) {
  const auto as = [&]<class Stored>(Stored) { return load(static_cast<const Stored*>(data) + at); };
  if constexpr (std::is_same_v<T, int32_t>) {
    if (dtype == DType::kInt8) return as(int8_t{});
    if (dtype == DType::kUInt8) return as(uint8_t{});
    if (dtype == DType::kInt16) return as(int16_t{});
  } else if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kBFloat16) return as(BFloat16{});
    if (dtype == DType::kFloat16) return as(Float16{});
  }
  return as(T{});
}

// For the folds of vec.h.
inline constexpr auto kLesser = [](auto a, auto b) { return a < b ? a : b; };
inline constexpr auto kGreater = [](auto a, auto b) { return a > b ? a : b; };

// The total of a power of two of running sums, in an order that is the same on every ISA.
template <class T, int kCount>
QK_INLINE T add_by_halves(T (&sums)[kCount]) {
#pragma GCC unroll 5
  for (int half = kCount / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

// The lines of one step. They may lie past the end, which a prefetch may and a pointer may not.
QK_INLINE void prefetch_step(const void* data, DType dtype, int64_t at) {
  if (kLanes == 1) return;  // the scalar loops never wait for memory
  const uintptr_t first = reinterpret_cast<uintptr_t>(data) + at * size_of(dtype);
  __builtin_prefetch(reinterpret_cast<const void*>(first));
  if (size_of(dtype) > 2) __builtin_prefetch(reinterpret_cast<const void*>(first + 64));
  asm volatile("");  // GCC takes a function that only prefetches to have no effect, and drops its calls
}

QK_INLINE void prefetch_step(const Streams& s, int64_t at) {
  prefetch_step(s.x, s.in_dtype, at + s.scanned);
  if (!s.past_cache) prefetch_step(s.out, s.out_dtype, at);
}

QK_INLINE void store_half_blocks(const Streams& s, int64_t at, Vec<int32_t> value) {
  constexpr int kHalf = 16, kCount = kLanes < kHalf ? kLanes : kHalf;
  uint8_t bytes[kLanes];
  store(bytes, value);
  const int written = s.half_block == HalfBlock::kHigh ? kHalf : 0;
  for (int lane = 0; lane < kLanes; lane += kCount) {
    uint8_t* low = static_cast<uint8_t*>(s.out) + (at + lane) + ((at + lane) & -kHalf);
    __builtin_memcpy(low + written, bytes + lane, kCount);
    if (!s.keep_other_half) __builtin_memset(low + (kHalf - written), 0, kCount);
  }
}

template <class Lanes>
QK_INLINE void store_output(const Streams& s, int64_t at, Lanes value) {
  using T = Lane<Lanes>;
  const auto as = [&]<class Stored>(Stored, auto lanes) { store(static_cast<Stored*>(s.out) + at, lanes); };
  if constexpr (std::is_same_v<T, int32_t>) {
    if (s.half_block != HalfBlock::kNo) return store_half_blocks(s, at, value);
    if (s.out_dtype == DType::kInt8 || s.out_dtype == DType::kUInt8) return as(uint8_t{}, value);
    if (s.out_dtype == DType::kInt16) return as(uint16_t{}, value);
    if (s.out_dtype == DType::kNone) return;
  } else if constexpr (std::is_same_v<T, float>) {
    if (s.out_dtype == DType::kBFloat16) return as(BFloat16{}, value);
    if (s.out_dtype == DType::kFloat16) return as(Float16{}, value);
    if (s.past_cache) return stream(static_cast<float*>(s.out) + at, value);
  }
  as(T{}, value);
}

QK_INLINE void store_output(const Streams& s, int64_t at, Unclamped<Vec<int32_t>> y) {
  const auto as = [&]<class Byte>(Byte) {
    store_clamped(static_cast<Byte*>(s.out) + at, y.level, Byte(y.lowest), Byte(y.highest));
  };
  if (s.out_dtype == DType::kInt8) return as(int8_t{});
  if (s.out_dtype == DType::kUInt8) return as(uint8_t{});
  if (s.out_dtype == DType::kInt16) return store(static_cast<uint16_t*>(s.out) + at, y.clamped());
  store(static_cast<int32_t*>(s.out) + at, y.clamped());
}

// The low kLanes bits, as a mask for lanes of T.
template <class T>
QK_INLINE auto from_bits(uint32_t bits) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr auto kBitOfLane = [] {
    std::array<Bits, kLanes> bit{};
    for (int lane = 0; lane < kLanes; ++lane) bit[lane] = Bits{1} << lane;
    return bit;
  }();
  const Vec<Bits> bit = load(kBitOfLane.data());
  return (Vec<Bits>(bits) & bit) == bit;
}

}  // namespace qk::cpu::QK_ISA
