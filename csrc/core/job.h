// One checked call, as pointers and sizes. plan/ makes it, torch/ gives it memory, and a back end runs it.
#pragma once

#include "core/dtype.h"
#include "core/nest.h"
#include "core/observer.h"

namespace qk {

enum class Op : uint8_t {
  kRequant,
  kQuant,
  kDequant,
  kFakeQuant,
  kDecode,
  kStraightThrough,
  kLsq,
  kObserve,  // and then kFakeQuant with what was observed, if there is an output
  kCastDeq,
  kCastHalf,
  kAddDeqRelu,
};

// cast_deq can write each 16 results to one half of a 32-byte block.
enum class HalfBlock : uint8_t { kNo, kLow, kHigh };

// Element i's flag is bit i % 32 of word i / 32, with i in memory order. Spare bits of the last word are 0.
inline constexpr int kMaskBits = 32;

QK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The arrays with an entry for each element. All are dense, and in one order.
struct Streams {
  const void* x = nullptr;
  const void* second = nullptr;  // another input of x's dtype: an addend, or the incoming gradient
  void* out = nullptr;
  // Set where the result was inside its range; optional. kStraightThrough reads it, and kDecode reads
  // `has_code` from here.
  uint32_t* mask = nullptr;
  uint8_t* codes = nullptr;      // of fake_quant's result; optional
  uint32_t* has_code = nullptr;  // a mask that comes with them
  DType in_dtype = DType::kNone;
  DType out_dtype = DType::kNone;  // kNone writes no output
  HalfBlock half_block = HalfBlock::kNo;
  bool keep_other_half = false;  // otherwise it is zeroed
  bool past_cache = false;  // a hint that `out` is too large to stay in a cache, and is aligned to a line
};

// A parameter's values: in the memory of x's device, or else a single one carried here. Absent means 0.
struct Parameter {
  const void* data = nullptr;
  DType dtype = DType::kNone;
  double constant = 0;  // exact for every valid value, cast_deq's 47-bit words included

  // For one of a single element, on its own device.
  template <Number T>
  QK_INLINE T value() const {
    return data ? read_parameter<T>(data, dtype, 0) : static_cast<T>(constant);
  }
  QK_INLINE bool is_set() const { return value<double>() != 0; }
};

// What kObserve has beside a kFakeQuant. The state is laid out as params[0] and params[1].
struct Observation {
  Observer observer;
  Parameter enabled, eps;
  int64_t groups = 0;
  ObserverState state;
};

struct Job {
  Op op;
  // Whether the call is known not to be narrow. Zero points on a GPU are left for the kernel to check.
  bool wide = false;
  Options options;
  int64_t size = 0;
  Streams streams;
  Parameter params[kMaxParams];  // in the order of the formula's prepare()
  double* sums[2] = {};          // kLsq: zeroed gradients, laid out as params[0] and params[1]; optional
  Nest nest;                     // may cover more than `size` elements
  // fake_quant's switch, where the host cannot read it. If there is one, it decides options.bypass.
  Parameter gate;
  Observation observation;

  void read_observed_parameters() {
    params[0] = {observation.state.scale, DType::kFloat32};
    params[1] = {observation.state.zero_point, DType::kInt32};
    if (options.folds) params[2] = {observation.state.gain, DType::kFloat32};
  }
};

}  // namespace qk
