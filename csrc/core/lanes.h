// The primitives that the formulas are written in, for a lane type of one element.
//
// A formula is a template over its lane type: a plain number here (the scalar back end, and a CUDA
// thread), or cpu/vec.h's Vec<T>, which overloads every name below.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define QK_INLINE __host__ __device__ __forceinline__
#elif defined(__clang__)
#define QK_INLINE inline __attribute__((always_inline))
#else
#define QK_INLINE inline  // the loops are [[gnu::flatten]], which always_inline would stop short
#endif

// For a template that a GPU gives types of its own.
#ifdef __CUDACC__
#define QK_DEVICE __device__
#else
#define QK_DEVICE
#endif

// Inlines everything that a function calls. With sanitizers' checks in it, that takes minutes to compile.
#ifdef __SANITIZE_ADDRESS__
#define QK_FLATTEN
#else
#define QK_FLATTEN [[gnu::flatten]]
#endif

namespace qk {

template <class T>
using Scalar = T;

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <class Lanes>
struct LaneOf {
  using Type = typename Lanes::Lane;
};
template <Number T>
struct LaneOf<T> {
  using Type = T;
};
template <class Lanes>
using Lane = typename LaneOf<Lanes>::Type;

// As static_cast: floats must be integers in range to become integers, and integers keep their low bits.
template <Number To, Number From>
QK_INLINE To convert(From value) {
  return static_cast<To>(value);
}

template <Number To, Number From>
QK_INLINE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

template <Number T>
QK_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

// A NaN `value` passes through these two. `bound` is never NaN.
template <Number T>
QK_INLINE T at_least(T value, T bound) {
  return bound > value ? bound : value;
}
template <Number T>
QK_INLINE T at_most(T value, T bound) {
  return bound < value ? bound : value;
}

// The other way round: a NaN `value` gives the bound.
template <class F>
QK_INLINE F lesser_number(F value, F bound) {
  return select(value < bound, value, bound);
}
template <class F>
QK_INLINE F greater_number(F value, F bound) {
  return select(value > bound, value, bound);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
// One instruction in place of two. Like NEON's, these rank -0 below +0, which no formula's result shows.
QK_INLINE float at_least(float value, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}
QK_INLINE float at_most(float value, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}
QK_INLINE float lesser_number(float value, float bound) { return fminf(value, bound); }
QK_INLINE float greater_number(float value, float bound) { return fmaxf(value, bound); }
#endif

template <std::floating_point T>
QK_INLINE T nearest_even(T value) {
  return std::rint(value);
}
// For a value that int32 can hold.
QK_INLINE int32_t nearest_int32(float value) { return static_cast<int32_t>(nearest_even(value)); }
QK_INLINE float abs(float value) { return std::fabs(value); }
template <std::floating_point T>
QK_INLINE T floor(T value) {
  return std::floor(value);
}
template <std::floating_point T>
QK_INLINE T ceil(T value) {
  return std::ceil(value);
}
template <std::floating_point T>
QK_INLINE T trunc(T value) {
  return std::trunc(value);
}

// floor((a * b + kNudge) / 2^31), where b >= 0 and kNudge is 0 or 2^30: the product of two Q31 numbers.
template <int32_t kNudge>
QK_INLINE int32_t multiply_q31(int32_t a, int32_t b) {
  return static_cast<int32_t>((int64_t{a} * b + kNudge) >> 31);
}

// What follows is built from the primitives, and so serves every lane type.

template <class Lanes, class Bound>
QK_INLINE Lanes clamp(Lanes value, Bound lowest, Bound highest) {
  return at_most(at_least(value, lowest), highest);
}

// `magnitude`, which is positive, with the sign of `sign`. It is one number, or has the same lanes.
template <class F, class Magnitude>
QK_INLINE F with_sign_of(F sign, Magnitude magnitude) {
  using Real = Lane<F>;
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  const auto sign_bit = reinterpret<Bits>(sign) & reinterpret<Bits>(-Real{0});
  return reinterpret<Real>(sign_bit | reinterpret<Bits>(magnitude));
}

template <class I>
QK_INLINE I wrapping_add(I a, I b) {
  return reinterpret<int32_t>(reinterpret<uint32_t>(a) + reinterpret<uint32_t>(b));
}

template <class I>
struct Sum {
  I wrapped;
  I saturated;
};

template <class I>
QK_INLINE Sum<I> add_int32(I a, I b) {
  const I wrapped = wrapping_add(a, b);
  // A sum has overflowed when its sign is that of neither term.
  const auto overflowed = ((a ^ wrapped) & (b ^ wrapped)) < 0;
  return {wrapped, select(overflowed, (a >> 31) ^ INT32_MAX, wrapped)};
}

// Integer values of any width or precision, saturated to int32.
template <class Lanes>
QK_INLINE auto saturate_int32(Lanes value) {
  using T = Lane<Lanes>;
  if constexpr (std::is_same_v<T, float>) {
    constexpr float kHighest = 0x1.fffffep30f;  // INT32_MAX itself is not a float
    const auto inside = convert<int32_t>(clamp(value, -0x1p31f, kHighest));
    return select(value > kHighest, decltype(inside)(INT32_MAX), inside);
  } else {
    return convert<int32_t>(clamp(value, T{INT32_MIN}, T{INT32_MAX}));
  }
}

// A formula's result, with whether it lay inside the output range before clamping.
template <class Lanes, class Mask>
struct Flagged {
  Lanes value;
  Mask inside;
};

template <class Lanes, class Mask>
QK_INLINE Flagged<Lanes, Mask> flagged(Lanes value, Mask inside) {
  return {value, inside};
}

}  // namespace qk
