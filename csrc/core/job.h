// One checked call, as pointers and sizes. plan/ makes it, torch/ gives it memory, and a back end runs it.
#pragma once

#include "core/dtype.h"
#include "core/nest.h"
#include "core/observer.h"
#include "core/packing.h"

namespace qk {

enum class Op : uint8_t {
  kRequant,
  kQuant,
  kDequant,
  kFakeQuant,
  kDecode,
  kStraightThrough,
  kLsq,
  kFoldGradients,
  kObserve,  // and then kFakeQuant with what was observed, if there is an output
  kCastDeq,
  kCastHalf,
  kAddDeqRelu,
  kTensorScale,
  kBlockFakeQuant,
  kBlockQuant,
  kBlockDequant,
  kPack,
  kUnpack,
};

// These find the range of each block first, unless it is given.
QK_INLINE bool scans_blocks(Op op) { return op >= Op::kTensorScale && op <= Op::kBlockQuant; }

// cast_deq can write each 16 results to one half of a 32-byte block.
enum class HalfBlock : uint8_t { kNo, kLow, kHigh };

// Element i's flag is bit i % 32 of word i / 32, with i in memory order. Spare bits of the last word are 0.
inline constexpr int kMaskBits = 32;

QK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The arrays with an entry for each element. All are dense, and in one order.
struct Streams {
  const void* x = nullptr;
  const void* second = nullptr;  // another input of x's dtype: an addend, a weight or a gradient
  void* out = nullptr;
  // Set where the result was inside its range; optional. kStraightThrough and kFoldGradients read it, and
  // kDecode reads `has_code` from here.
  uint32_t* mask = nullptr;
  uint8_t* codes = nullptr;      // of fake_quant's result; optional
  uint32_t* has_code = nullptr;  // a mask that comes with them
  DType in_dtype = DType::kNone;
  DType out_dtype = DType::kNone;  // kNone writes no output
  HalfBlock half_block = HalfBlock::kNo;
  bool keep_other_half = false;  // otherwise it is zeroed
  bool past_cache = false;  // a hint that `out` is too large to stay in a cache, and is aligned to a line
  int32_t scanned = 0;      // a hint that so many elements of x are in a cache, and the next are wanted soon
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
  int64_t groups = 0;  // or a block format's blocks
  ObserverState state;
};

// Where block_quant puts each block's scale and offset. They are laid out as params[0] and params[1].
struct BlockResults {
  void *scale = nullptr, *offset = nullptr;
  DType scale_dtype = DType::kNone, offset_dtype = DType::kNone;

  BlockResults from(int64_t block) const {
    const auto at = [&](void* array, DType dtype) {
      return array ? static_cast<char*>(array) + block * size_of(dtype) : nullptr;
    };
    return {at(scale, scale_dtype), at(offset, offset_dtype), scale_dtype, offset_dtype};
  }
};

struct BlockWork : BlockResults {
  bool has_ranges = false;          // in params[0] and params[1]; otherwise those have only their strides
  bool lacks_tensor_scale = false;  // the format has one, and the caller gave none
};

// kFoldGradients takes its streams as `count` rows of `length` elements, with a gain for each row.
struct FoldedRows {
  int64_t count = 0, length = 0;
  const float* gain = nullptr;
  float* gain_gradient = nullptr;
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
  BlockWork blocks;
  FoldedRows rows;
  Packing packing;
  DType float8 = DType::kNone;  // the result's dtype, if it is one that kernels see as bytes

  DType result_dtype() const { return float8 == DType::kNone ? streams.out_dtype : float8; }
  void set_result_dtype(DType dtype) {
    streams.out_dtype = as_kernels_see(dtype);
    float8 = is_float8(dtype) ? dtype : DType::kNone;
  }

  void read_observed_parameters() {
    params[0] = {observation.state.scale, DType::kFloat32};
    params[1] = {observation.state.zero_point, DType::kInt32};
    if (options.folds) params[2] = {observation.state.gain, DType::kFloat32};
  }
};

}  // namespace qk
