// Vec<T>: kLanes elements in as many registers as they fill, with core/lanes.h's primitives.
//
// Several registers at once give narrowing stores something to pack, keep the pipelines busy, and make a
// branch on an option cheap enough to leave inside the loop.
//
// An ISA's header defines kLanes and, in namespace isa, these for one register:
//   at_least, at_most   float maximum and minimum that let a NaN `value` through
//   round<Direction>    to an integer, as a float
//   nearest_int32       as in core/lanes.h
//   widen, narrow       between 32- and 64-bit elements, as static_cast would
//   load, store         to and from 8- and 16-bit memory; integer stores keep the low bits
//   store_clamped       to 8-bit memory, saturating to a range
//   stream              a float store that need not pass through the cache, and finish_streaming
//   to_bits             a whole Vec's mask as bits, the first lane lowest
//   permute             values[indices[lane]]
//   multiply_q31        as in core/lanes.h
//
// A store to bfloat16 first parts the floats into their high and low halves, so that rounding takes half as
// many registers. The high half goes up if the low one exceeds 0x8000, or equals it and the high one is odd:
//   carry = (low - (~high & 1)) >> 15, with the difference stopping at 0
// Only the NaNs 0x7FFF and 0xFFFF could then overflow into a number. A signed saturating sum keeps the first,
// and an unsigned maximum with `high` the second. No arithmetic gives a NaN whose high half is an infinity's.
#pragma once

#include <utility>

namespace qk::cpu::QK_ISA {

template <class T>
struct Vec;

// The Vec whose register i is make(i). The braces fix the order of the calls: left to itself GCC takes the
// last first, and memory that is walked downwards within each step is prefetched badly.
template <class T, class Make>
QK_INLINE Vec<T> each(Make make) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return Vec<T>{std::in_place, Register<T>(make(kIndex))...};
  }(std::make_index_sequence<Vec<T>::kRegisters>{});
}

template <class T>
struct Vec {
  using Lane = T;
  using Signed = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  using Mask = Vec<Signed>;  // each lane all ones or all zeros

  static constexpr int kPerRegister = QK_REGISTER_BYTES / sizeof(T);
  static constexpr int kRegisters = kLanes / kPerRegister;

  Register<T> r[kRegisters];

  Vec() = default;
  QK_INLINE Vec(std::in_place_t, auto... registers) : r{registers...} {}
  // Copies go register by register. Left to itself, GCC may move a struct through the stack in pieces of 16
  // bytes, and a load that spans two such stores has to wait for both to reach the cache.
  QK_INLINE Vec(const Vec& other) : Vec(each<T>([&](int i) { return other.r[i]; })) {}
  QK_INLINE Vec& operator=(const Vec& other) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      ((r[kIndex] = other.r[kIndex]), ...);
    }(std::make_index_sequence<kRegisters>{});
    return *this;
  }
  // Broadcasts. Subtracting +0 changes nothing, not even -0.
  QK_INLINE Vec(T value) : Vec(each<T>([&](int) { return value - Register<T>{}; })) {}

#define QK_OPERATOR(Result, op)                                   \
  friend QK_INLINE Vec<Result> operator op(Vec a, Vec b) {        \
    return each<Result>([&](int i) { return a.r[i] op b.r[i]; }); \
  }
  // clang-format off
  QK_OPERATOR(T, +) QK_OPERATOR(T, -) QK_OPERATOR(T, *) QK_OPERATOR(T, /)
  QK_OPERATOR(T, &) QK_OPERATOR(T, |) QK_OPERATOR(T, ^) QK_OPERATOR(T, <<) QK_OPERATOR(T, >>)
  QK_OPERATOR(Signed, ==) QK_OPERATOR(Signed, <) QK_OPERATOR(Signed, >)
#undef QK_OPERATOR

  friend QK_INLINE Vec operator~(Vec a) { return each<T>([&](int i) { return ~a.r[i]; }); }
  // clang-format on
  friend QK_INLINE Vec operator<<(Vec a, int count) {
    return each<T>([&](int i) { return a.r[i] << count; });
  }
  friend QK_INLINE Vec operator>>(Vec a, int count) {
    return each<T>([&](int i) { return a.r[i] >> count; });
  }

  friend QK_INLINE Vec at_least(Vec value, Vec bound) {
    return each<T>([&](int i) {
      if constexpr (std::is_floating_point_v<T>) return isa::at_least(value.r[i], bound.r[i]);
      return bound.r[i] > value.r[i] ? bound.r[i] : value.r[i];
    });
  }
  friend QK_INLINE Vec at_most(Vec value, Vec bound) {
    return each<T>([&](int i) {
      if constexpr (std::is_floating_point_v<T>) return isa::at_most(value.r[i], bound.r[i]);
      return bound.r[i] < value.r[i] ? bound.r[i] : value.r[i];
    });
  }

  template <Direction kDirection>
  QK_INLINE Vec rounded() const {
    return each<T>([&](int i) { return isa::round<kDirection>(r[i]); });
  }
  friend QK_INLINE Vec nearest_even(Vec v) { return v.template rounded<Direction::kNearestEven>(); }
  friend QK_INLINE Vec floor(Vec v) { return v.template rounded<Direction::kDown>(); }
  friend QK_INLINE Vec ceil(Vec v) { return v.template rounded<Direction::kUp>(); }
  friend QK_INLINE Vec trunc(Vec v) { return v.template rounded<Direction::kTowardZero>(); }
};

template <class T>
QK_INLINE Vec<T> select(typename Vec<T>::Mask condition, Vec<T> yes, Vec<T> no) {
  return each<T>([&](int i) { return condition.r[i] ? yes.r[i] : no.r[i]; });
}

template <class To, class From>
QK_INLINE Vec<To> reinterpret(Vec<From> v) {
  static_assert(sizeof(To) == sizeof(From));
  return each<To>([&](int i) { return v.r[i]; });
}

template <class To, class From>
QK_INLINE Vec<To> convert(Vec<From> v) {
  return each<To>([&](int i) {
    if constexpr (sizeof(To) == sizeof(From)) {
      return __builtin_convertvector(v.r[i], Register<To>);
    } else if constexpr (sizeof(To) < sizeof(From)) {
      return isa::narrow(v.r[2 * i], v.r[2 * i + 1], To{});
    } else {
      const auto halves = isa::widen(v.r[i / 2], To{});
      return i % 2 == 0 ? halves.low : halves.high;
    }
  });
}

QK_INLINE Vec<float> abs(Vec<float> v) { return reinterpret<float>(reinterpret<int32_t>(v) & INT32_MAX); }

QK_INLINE Vec<int32_t> nearest_int32(Vec<float> v) {
  return each<int32_t>([&](int i) { return isa::nearest_int32(v.r[i]); });
}

template <int32_t kNudge>
QK_INLINE Vec<int32_t> multiply_q31(Vec<int32_t> a, Vec<int32_t> b) {
  return each<int32_t>([&](int i) { return isa::multiply_q31<kNudge>(a.r[i], b.r[i]); });
}

// Loads and stores need only the element's alignment, and touch exactly kLanes elements.

template <class T>
QK_INLINE Register<T> load_register(const T* from) {
  Register<T> value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// Small integers are widened to int32, and 16-bit floats to float.
template <class Stored>
QK_INLINE auto load(const Stored* from) {
  using T = decltype(+number(*from));
  return each<T>([&](int i) {
    if constexpr (sizeof(Stored) < 4) {
      return isa::load(from + i * Vec<T>::kPerRegister);
    } else {
      return load_register(from + i * Vec<T>::kPerRegister);
    }
  });
}

template <class Stored, class T>
QK_INLINE void store(Stored* to, Vec<T> v) {
  if constexpr (sizeof(Stored) < 4 && !std::is_same_v<Stored, Float16>) {
    isa::store(to, v.r);
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < Vec<T>::kRegisters; ++i, to += Vec<T>::kPerRegister) {
      const Register<T> value = v.r[i];
      if constexpr (std::is_same_v<Stored, T>) {
        __builtin_memcpy(to, &value, sizeof value);
      } else {
        isa::store(to, value);
      }
    }
  }
}

// A NaN stays one unless its low half is set, which neither a bfloat16 nor arithmetic on one can bring about.
QK_INLINE Vec<float> nearest_bfloat16(Vec<float> v) {
  const auto bits = reinterpret<uint32_t>(v);
  return reinterpret<float>((bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u);
}
QK_INLINE Vec<float> nearest_float16(Vec<float> v) {
  Float16 halves[kLanes];
  store(halves, v);
  return load(halves);
}

// To aligned memory, around the cache. Other threads see it after finish_streaming().
QK_INLINE void stream(float* to, Vec<float> v) {
#pragma GCC unroll 8
  for (int i = 0; i < v.kRegisters; ++i) isa::stream(to + i * v.kPerRegister, v.r[i]);
}
using isa::finish_streaming;

template <class Byte>
QK_INLINE void store_clamped(Byte* to, Vec<int32_t> v, Byte lowest, Byte highest) {
  isa::store_clamped(to, v.r, lowest, highest);
}

template <class Signed>
QK_INLINE uint32_t to_bits(Vec<Signed> mask) {
  return isa::to_bits(convert<int32_t>(mask).r);
}

template <size_t kDistance, class R, size_t... kLane>
QK_INLINE R fold_lanes(R r, auto combine, std::index_sequence<kLane...> lanes) {
  if constexpr (kDistance == 0) {
    return r;
  } else {
    const R across = __builtin_shufflevector(r, r, (kLane ^ kDistance)...);
    return fold_lanes<kDistance / 2>(combine(r, across), combine, lanes);
  }
}

// All the lanes as one value, in no set order. `combine` takes two registers.
template <class T>
QK_INLINE T fold(Vec<T> v, auto combine) {
  constexpr int kCount = Vec<T>::kPerRegister;
  Register<T> r = v.r[0];
#pragma GCC unroll 8
  for (int i = 1; i < v.kRegisters; ++i) r = combine(r, v.r[i]);
  return fold_lanes<kCount / 2>(r, combine, std::make_index_sequence<kCount>{})[0];
}

// Each of v's kParts equal parts as one register, in no set order.
template <int kParts, class T>
QK_INLINE void fold_parts(Vec<T> v, Register<T>* to, auto combine) {
  constexpr int kEach = Vec<T>::kRegisters / kParts;
#pragma GCC unroll 8
  for (int i = 0; i < v.kRegisters; ++i) to[i / kEach] = i % kEach ? combine(to[i / kEach], v.r[i]) : v.r[i];
}

// Lane i of the result is the fold of from[i], for i below kCount. Two registers are folded into one at each
// step: each keeps half of its lanes, and hands the other half across. That costs four operations a register,
// where folding each alone would cost two for every halving.
template <size_t kCount, class R, size_t... kLane>
QK_INLINE R fold_across(const R* from, auto combine, std::index_sequence<kLane...> lanes) {
  if constexpr (kCount == 1) {
    return *from;
  } else {
    constexpr size_t kHalf = kCount / 2, kOther = sizeof...(kLane);
    const R a = fold_across<kHalf>(from, combine, lanes),
            b = fold_across<kHalf>(from + kHalf, combine, lanes);
    const R kept = __builtin_shufflevector(a, b, (kLane & kHalf ? kLane + kOther : kLane)...);
    const R handed = __builtin_shufflevector(a, b, (kLane & kHalf ? kLane : kLane + kOther)...);
    return combine(kept, __builtin_shufflevector(handed, handed, (kLane ^ kHalf)...));
  }
}

// The same for kLanes registers.
template <class T>
QK_INLINE Vec<T> fold_each(const Register<T>* from, auto combine) {
  constexpr size_t kCount = Vec<T>::kPerRegister;
  return each<T>([&](int i) {
    return fold_across<kCount>(from + i * kCount, combine, std::make_index_sequence<kCount>{});
  });
}

// values[k] in every lane of part k.
template <int kParts, class T>
QK_INLINE Vec<T> spread(const T* values) {
  if constexpr (kParts == kLanes) return load(values);
  return each<T>([&](int i) { return values[i * kParts / Vec<T>::kRegisters] - Register<T>{}; });
}

// table[indices[lane]], where each index equals the one before or exceeds it by 1. One register's worth of
// the table then holds all that a register needs, so a permute does the work of a gather. If kSlowly, the
// indices rise so seldom that it holds all that the whole Vec needs. The table must have that much room after
// its last entry.
template <bool kSlowly, class T>
QK_INLINE Vec<T> look_up(const T* table, const int32_t* indices) {
  return each<T>([&](int i) {
    const int32_t* index = indices + i * Vec<T>::kPerRegister;
    const int32_t first = kSlowly ? *indices : *index;
    Register<T> values = load_register(table + first);
    if constexpr (sizeof(T) == 4) {
      values = Register<T>(isa::permute(I32(values), load_register(index) - first));
    } else {
      for (int lane = 0; lane < Vec<T>::kPerRegister; ++lane) values[lane] = table[index[lane]];
    }
    return values;
  });
}

}  // namespace qk::cpu::QK_ISA
