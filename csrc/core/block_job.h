// What the CPU and CUDA share in running a block format: where blocks lie, and what is kept of each.
#pragma once

#include <optional>

#include "core/blocks.h"
#include "core/job.h"

namespace qk {

inline constexpr int kHalfWord = kMaskBits / 2;

// The tensor as a matrix in memory order, and its blocks as rectangles in that. A block that is a run has a
// height of 1, and then the whole tensor is one row. A block of a transposed weight has a width of 1.
struct Rectangles {
  int64_t height, width;
  int64_t across;  // how many lie side by side

  // From one row to the next.
  QK_INLINE int64_t pitch() const { return across * width; }
  // Blocks are counted in memory order.
  QK_INLINE int64_t origin(int64_t block) const {
    return (block / across * height * across + block % across) * width;
  }
  // The fewest neighbouring blocks that own their words of the mask, and their elements.
  QK_INLINE int64_t abreast() const { return ceil_div(kMaskBits, width); }
  QK_INLINE int64_t strip() const { return abreast() * width * height; }
};

// The job's blocks, if they are whole words of the mask wide, or half of one, or one element.
inline std::optional<Rectangles> rectangles_of(const Job& job) {
  if (job.op == Op::kTensorScale || job.blocks.has_ranges) return {};
  int depth = job.nest.depth;
  const auto next = [&](bool within) {
    const bool found = depth > 0 && (job.nest.loops[depth - 1].stride[0] == 0) == within;
    return found ? job.nest.loops[--depth].extent : 1;
  };
  const int64_t width = next(true), across = next(false), height = next(true);
  next(false);
  const bool in_words = width % kMaskBits == 0 || width == kHalfWord || width == 1;
  if (depth > 0 || !in_words || across * width % kMaskBits != 0) return {};
  return Rectangles{height, width, across};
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

// Where any block starts, from its index in memory order. A Radix splits a digit off that index, as a GPU
// does without dividing. For `members`, it is where an element lies from there, by its index in the block.
template <class Radix>
class Origins {
 public:
  explicit Origins(const Nest& nest, bool members = false) {
    int64_t pitch = 1;
    for (int d = nest.depth - 1; d >= 0; pitch *= nest.loops[d--].extent) {
      const Loop& loop = nest.loops[d];
      if (loop.stride[0] == 0) within = pitch;
      if ((loop.stride[0] == 0) == members) digits_[depth_++] = {Radix(loop.extent), pitch};
    }
  }

  template <class Index>
  QK_DEVICE Index of(Index index) const {
    Index origin = 0;
    for (int d = 0; d < depth_; ++d) origin += digits_[d].extent.take_digit(index) * Index(digits_[d].pitch);
    return origin;
  }

  int64_t within = 1;  // the pitch of a block that lies along one dimension, as signed_max's do

 private:
  struct Digit {
    Radix extent;
    int64_t pitch;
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
