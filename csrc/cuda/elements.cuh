// Elements as they are stored, to and from the types that the formulas work in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/job.h"
#include "core/level.h"

namespace qk::cuda {

// The neighbours that a thread maps together.
inline constexpr int kPack = 4;

template <class To, class From>
__device__ __forceinline__ To same_bytes(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Calls `visit` with a value of the type in which `dtype` stores a T.
template <class T, class Visitor>
__device__ __forceinline__ void visit_stored(DType dtype, Visitor&& visit) {
  if constexpr (std::is_same_v<T, int32_t>) {
    if (dtype == DType::kInt8) return visit(int8_t{});
    if (dtype == DType::kUInt8) return visit(uint8_t{});
    if (dtype == DType::kInt16) return visit(int16_t{});
  } else if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kBFloat16) return visit(BFloat16{});
    if (dtype == DType::kFloat16) return visit(Float16{});
  }
  visit(T{});
}

// The same on the host, for a floating dtype, to choose a kernel.
template <class Visitor>
auto visit_floats(DType dtype, Visitor visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kFloat32) return visit(float{});
  return visit(double{});
}

// What a stored float is worked on as. The host cannot ask decode(): nvcc hides a device function's body from
// it, and so deduces another type.
template <class Stored>
using RealOf = std::conditional_t<sizeof(Stored) == 8, double, float>;

template <class Stored>
__device__ __forceinline__ auto decode(Stored stored) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return __half2float(__ushort_as_half(stored.bits));
  } else {
    return number(stored);
  }
}

// Integers keep their low bits.
template <class Stored, class T>
__device__ __forceinline__ Stored encode(T value) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else {
    return static_cast<Stored>(value);
  }
}

// Two 16-bit floats take one instruction.
template <class Stored>
__device__ __forceinline__ uint32_t encode_pair(float low, float high) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return same_bytes<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return same_bytes<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class Stored>
inline constexpr int kPerUnit = sizeof(uint4) / sizeof(Stored);

// kCount neighbours, which are moved in one access. They are held as whole words, since the compiler would
// give each narrow element a register of its own.
template <class Stored, int kCount = kPerUnit<Stored>>
struct alignas(kCount * sizeof(Stored) < 16 ? kCount * sizeof(Stored) : 16) Unit {
  static constexpr int kBits = 8 * sizeof(Stored);
  static constexpr int kPerWord = kCount == 1 || kBits >= 32 ? 1 : 32 / kBits;

  std::conditional_t<kPerWord == 1, Stored, uint32_t> words[kCount / kPerWord];

  __device__ __forceinline__ auto at(int i) const {
    if constexpr (kPerWord == 1) {
      return decode(words[i]);
    } else {
      using Bits = std::conditional_t<kBits == 8, uint8_t, uint16_t>;
      return decode(same_bytes<Stored>(Bits(words[i / kPerWord] >> (i % kPerWord * kBits))));
    }
  }

  template <class T>
  static __device__ __forceinline__ Unit of(const T (&values)[kCount]) {
    Unit unit;
    for (int w = 0; w < kCount / kPerWord; ++w) {
      const T* v = values + w * kPerWord;
      if constexpr (kPerWord == 1) {
        unit.words[w] = encode<Stored>(v[0]);
      } else if constexpr (!std::is_integral_v<Stored>) {
        unit.words[w] = encode_pair<Stored>(v[0], v[1]);
      } else if constexpr (kPerWord == 2) {
        unit.words[w] = __byte_perm(v[0], v[1], 0x5410);
      } else {
        unit.words[w] = __byte_perm(__byte_perm(v[0], v[1], 0x40), __byte_perm(v[2], v[3], 0x40), 0x5410);
      }
    }
    return unit;
  }
};

// Where output element `index` goes. With half blocks, the other half of its block is kHalfBlock away.
inline constexpr int kHalfBlock = 16;
__device__ inline int64_t output_position(const Streams& s, int64_t index) {
  if (s.half_block == HalfBlock::kNo) return index;
  return index + (index & -kHalfBlock) + (s.half_block == HalfBlock::kHigh ? kHalfBlock : 0);
}
__device__ inline bool zeroes_other_half(const Streams& s) {
  return s.half_block != HalfBlock::kNo && !s.keep_other_half;
}

template <class T>
__device__ __forceinline__ T load_element(const void* data, DType dtype, int64_t index) {
  T value;
  visit_stored<T>(dtype,
                  [&](auto stored) { value = decode(static_cast<const decltype(stored)*>(data)[index]); });
  return value;
}

template <class T>
__device__ __forceinline__ void store_element(const Streams& s, int64_t index, T value) {
  visit_stored<T>(s.out_dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const int64_t position = output_position(s, index);
    static_cast<Stored*>(s.out)[position] = encode<Stored>(value);
    if (zeroes_other_half(s)) static_cast<Stored*>(s.out)[position ^ kHalfBlock] = Stored{};
  });
}

}  // namespace qk::cuda
