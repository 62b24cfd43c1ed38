// What the CPU and CUDA share in running a block format: where blocks lie, and what is kept of each.
#pragma once

#include <algorithm>

#include "core/blocks.h"
#include "core/job.h"

namespace qk {

inline constexpr int kShortestRun = kMaskBits / 2;
inline constexpr int64_t kLongestRun = 1 << 15;  // so that it is still in a cache when it is rounded

// The fused kernels take blocks that follow one another in memory, in the order of their scales, and that are
// whole words of the mask or halves of one. This is their length, or 0 for any other job.
inline int64_t fused_run(const Job& job) {
  const Loop &outer = job.nest.loops[0], &inner = job.nest.loops[job.nest.depth - 1];
  const bool in_order = job.nest.depth == 1 || (job.nest.depth == 2 && outer.stride[0] == 1);
  const bool whole =
      inner.extent % kMaskBits == 0 || (inner.extent == kShortestRun && job.size % kMaskBits == 0);
  const bool scans = job.op != Op::kTensorScale && !job.blocks.has_ranges;
  return scans && in_order && inner.stride[0] == 0 && whole && inner.extent <= kLongestRun ? inner.extent : 0;
}

// signed_max takes the first element of greatest magnitude. The range tells which that is unless its ends
// tie, which is rare enough to search for. The block starts at `origin`, and its elements are `pitch` apart.
QK_INLINE bool ends_tie(Range<float> range) { return -range.min == range.max; }
QK_INLINE Range<float> first_peak(const Streams& s, int64_t origin, int64_t pitch, Range<float> range) {
  for (int64_t at = origin;; at += pitch) {
    const float x = read_parameter<float>(s.x, s.in_dtype, at);
    if (abs(x) == range.max) return {x, x};
  }
}

// Where any block starts, from its index among the scales. A Radix splits a digit off that index, as a GPU
// does without dividing.
template <class Radix>
class Origins {
 public:
  explicit Origins(const Nest& nest) {
    int64_t pitch = 1;
    for (int d = nest.depth - 1; d >= 0; pitch *= nest.loops[d--].extent) {
      const Loop& loop = nest.loops[d];
      if (loop.stride[0] == 0) within = pitch;
      if (loop.stride[0] != 0) digits_[depth_++] = {Radix(loop.extent), loop.stride[0], pitch};
    }
    std::ranges::sort(digits_, digits_ + depth_, {}, &Digit::stride);
  }

  QK_DEVICE int64_t of(int64_t block) const {
    int64_t origin = 0;
    for (int d = 0; d < depth_; ++d) origin += digits_[d].extent.take_digit(block) * digits_[d].pitch;
    return origin;
  }

  int64_t within = 1;  // the pitch of a block that lies along one dimension, as signed_max's do

 private:
  struct Digit {
    Radix extent;
    int64_t stride, pitch;
  };
  int depth_ = 0;
  Digit digits_[Nest::kMaxDepth] = {};
};

// `value` is one that the dtype holds exactly.
QK_INLINE void store_exactly(void* array, DType dtype, int64_t index, float value) {
  const auto as = [&]<class Stored>(Stored stored) { static_cast<Stored*>(array)[index] = stored; };
  if (dtype == DType::kFloat32) return as(value);
  if (dtype == DType::kBFloat16) return as(uint16_t(to_bfloat16(value)));
  if (dtype == DType::kFloat16) return as(uint16_t(to_float16(value)));
  if (dtype == DType::kFloat8E8M0) return as(uint8_t(reinterpret<uint32_t>(value) >> kFractionBits));
  if (dtype == DType::kFloat8E4M3) return as(uint8_t(Minifloats::e4m3().code_of(value)));
  as(uint8_t(value == value ? int32_t(value) : 0));
}

// Writes block_quant's scale and offset for one block.
QK_INLINE void store_block(const BlockResults& to, Offset kind, int64_t index, const Block<float>& block) {
  store_exactly(to.scale, to.scale_dtype, index, block.stored_scale);
  if (kind == Offset::kNone) return;
  store_exactly(to.offset, to.offset_dtype, index,
                kind == Offset::kZeroPoint ? block.zero_point : block.offset);
}

// All that is left to do for one block between a scan, which has found its range, and the rounding.
template <class Radix>
QK_DEVICE void finish_block(const Job& job, const Origins<Radix>& origins, int64_t index) {
  const auto end = [&](int slot) -> float& {
    return static_cast<float*>(const_cast<void*>(job.params[slot].data))[index];
  };
  const Blocks blocks(job.options);
  Range<float> range{end(0), end(1)};
  if (job.op == Op::kTensorScale) {
    *static_cast<float*>(job.streams.out) = blocks.tensor_scale(range);
    return;
  }
  if (job.options.format.rule == Rule::kSignedMax && ends_tie(range)) {
    range = first_peak(job.streams, origins.of(index), origins.within, range);
    end(0) = end(1) = range.max;  // these are a scan's, since signed_max takes no given ranges
  }
  if (job.op != Op::kBlockQuant) return;
  store_block(job.blocks, job.options.format.offset, index,
              blocks.choose(range, job.params[2].value<float>()));
}

inline bool needs_finishing(const Job& job) {
  return job.op != Op::kBlockFakeQuant || job.options.format.rule == Rule::kSignedMax;
}

inline Job with_ranges(Job job, Range<const float*> ranges) {
  job.params[0] = {ranges.min, DType::kFloat32};
  job.params[1] = {ranges.max, DType::kFloat32};
  job.blocks.has_ranges = true;
  return job;
}

}  // namespace qk
