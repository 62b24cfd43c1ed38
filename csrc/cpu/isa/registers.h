// One vector register of each element type. The compiler's vector extension gives these their arithmetic,
// logic and comparisons; an ISA's header, which includes this one, adds what the extension lacks.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace qk::cpu::QK_ISA {

template <class T>
struct RegisterOf {
  typedef T Type __attribute__((vector_size(QK_REGISTER_BYTES)));
};
template <class T>
using Register = typename RegisterOf<T>::Type;

using F32 = Register<float>;
using F64 = Register<double>;
using I32 = Register<int32_t>;
using I64 = Register<int64_t>;
using U16 = Register<uint16_t>;

template <class T>
QK_INLINE Register<T> clamp_register(Register<T> value, T lowest, T highest) {
  const Register<T> low = lowest - Register<T>{}, high = highest - Register<T>{};
  value = value < low ? low : value;
  return value > high ? high : value;
}

// The four roundings that hardware has, numbered as x86 does.
enum class Direction { kNearestEven, kDown, kUp, kTowardZero };

// The two registers that hold one register's elements at twice the width.
template <class Wide>
struct Halves {
  Wide low, high;
};

}  // namespace qk::cpu::QK_ISA
