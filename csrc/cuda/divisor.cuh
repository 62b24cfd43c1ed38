// Division by a number known at launch, as a multiplication (Granlund and Montgomery, 1994).
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace qk::cuda {

// A GPU has no 64-bit integer arithmetic, and takes about five times the instructions to imitate it. So code
// that splits indices is a template over their type, and uses this one wherever they stay below 2^31.
using ShortIndex = uint32_t;

// With 2^(s-1) < d <= 2^s and a word of w bits, n / d = n * m / 2^(w+s) for m = floor(2^(w+s) / d) + 1. That
// m has w + 1 bits, so its top one is applied as an addition, which cannot overflow for n < 2^(w-1).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor) : value_(divisor) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(divisor)) ++shift_;
    const auto excess = static_cast<unsigned __int128>((uint64_t{1} << shift_) - divisor);
    multiplier_ = static_cast<uint64_t>((excess << 64) / static_cast<uint64_t>(divisor)) + 1;
    short_multiplier_ = static_cast<uint32_t>((excess << 32) / static_cast<uint64_t>(divisor)) + 1;
  }

  __host__ __device__ int64_t value() const { return value_; }

  __device__ int64_t quotient(int64_t n) const { return (__umul64hi(n, multiplier_) + n) >> shift_; }
  // The divisor too must be below 2^31.
  __device__ ShortIndex quotient(ShortIndex n) const {
    return (__umulhi(n, short_multiplier_) + n) >> shift_;
  }

  // Returns n's remainder, and leaves the quotient in n.
  template <class Index>
  __device__ Index take_digit(Index& n) const {
    const Index whole = n;
    n = quotient(whole);
    return whole - n * Index(value_);
  }

 private:
  int64_t value_ = 1;
  uint64_t multiplier_ = 1;
  uint32_t short_multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace qk::cuda
