// The fused loops of the block formats. Like kernels.cpp, this is compiled once for each ISA, and all that it
// emits must lie in that ISA's namespace.
//
// Blocks go in batches that stay in a cache. A batch is scanned, with a register for each block. Those are
// folded so that each block has a lane, and kLanes blocks then choose their scales at once. Last, the
// elements are rounded row by row, while the next batch is fetched.

#include QK_ISA_HEADER

#include "core/formula.h"
#include "cpu/block_batch.h"
#include "cpu/blocks.h"

namespace qk::cpu::QK_ISA {
namespace {

// NVFP4's blocks are so short that this would take a fifth of its time, if it tested every option.
template <bool kLikeNvfp4>
QK_FLATTEN void choose_scales(const Job& job, Range<const float*> ranges, float g, Batch& batch) {
  Options options = job.options;
  if (kLikeNvfp4) {
    ranges.min = ranges.max;
    options.is_float = true;
    options.format.rule = Rule::kAbsmax;
    options.format.storage = Storage::kE4M3;
    options.format.offset = Offset::kNone;
  }
  const Blocks format(options);
  for (int first = 0; first < batch.count; first += kLanes) {
    const auto chosen = format.choose<Vec<float>>({load(ranges.min + first), load(ranges.max + first)}, g);
    const auto keep = [&](Field& field, Vec<float> lanes) { store(field.entry + first, lanes); };
    Blocks::each_field(keep, batch.blocks, chosen);
    keep(batch.blocks.stored_scale, chosen.stored_scale);
  }
}

QK_FLATTEN void store_scales(const Job& job, int64_t first, const Batch& batch) {
  const BlockResults results = job.blocks;
  for (int i = 0; i < batch.count; ++i) {
    Block<float> block;
    Blocks::each_field([&](float& value, const Field& field) { value = field.entry[i]; }, block,
                       batch.blocks);
    block.stored_scale = batch.blocks.stored_scale.entry[i];
    store_block(results, job.options.format.offset, first + i, block);
  }
}

// Where t is rounded to bfloat16, an element's chain of steps is too long for a processor to overlap it with
// the next. So a long block goes in stretches, whose quotients are found first, by a quicker rounding.
constexpr int kStretch = 256;

// Veltkamp's split, which ties to even. Unlike nearest_bfloat16 it overflows on a huge t, and keeps more bits
// of a subnormal one, which rounds to the integer 0 anyway.
QK_INLINE Vec<float> to_8_bits(Vec<float> t) {
  const Vec<float> big = t * 65537.0f;
  return big - (big - t);
}

// |t| is about the divisor at most, if the scale is a range that holds 0 over it, and cannot saturate.
bool suits_stretches(const Job& job, const Rectangles& blocks) {
  const FormatOptions& o = job.options.format;
  const bool holds_zero = o.rule == Rule::kAbsmax || o.rule == Rule::kRange0;
  const bool small = holds_zero && o.storage == Storage::kInput && qk::abs(o.divisor) < 0x1p90f;
  return small && blocks.width >= kStretch;
}

// kDType and kMethod are known unless the first is kNone.
template <class Formula, int kParts, DType kDType = DType::kNone, Method kMethod = Method{},
          bool kInStretches = false>
QK_FLATTEN void round_batch(const Job& job, const Batch& batch) {
  // Local copies: the compiler then knows that no store changes them.
  Options options = job.options;
  Streams s = job.streams;
  if constexpr (kDType != DType::kNone) {
    kMethod.assume(options);
    if (!kMethod.may_mask) s.mask = nullptr;
    s.in_dtype = s.out_dtype = options.format.input = kDType;
  }
  options.bypass = s.past_cache = false;
  s.half_block = HalfBlock::kNo;
  const Formula formula(options);

  const int count = batch.count, length = kParts > 1 ? kLanes : batch.width;
  const int64_t pitch = batch.pitch, last_row = batch.begin + (batch.height - 1) * pitch;
  const int64_t next_batch = batch.to_next, written_soon = batch.height > 1 ? pitch : kLookahead;
  [[maybe_unused]] uint32_t inside = 0;
  const auto x_at = [&](int64_t i) {
    prefetch_step(s.x, s.in_dtype, i + next_batch);
    return load_input<float>(s.x, s.in_dtype, i);
  };
  const auto finish = [&](int64_t i, Vec<float> t, const auto& p) {
    prefetch_step(s.out, s.out_dtype, i + written_soon);
    if constexpr (const auto y = formula.from_quotient(t, p); HasFlag<decltype(y)>) {
      if (s.mask) {
        const int lane = kLanes == kMaskBits ? 0 : uint64_t(i) % kMaskBits;
        s.mask[uint64_t(i) / kMaskBits] = inside = (lane ? inside : 0) | to_bits(y.inside) << lane;
      }
      store_output(s, i, y.value);
    } else {
      store(static_cast<uint8_t*>(s.out) + i, y);
    }
  };

  for (int64_t row = batch.begin; row <= last_row; row += pitch) {
    int64_t at = row;
    for (int block = 0; block < count; block += kParts) {
      BlockParams<Vec<float>> p;
      Blocks::each_field(
          [&](Vec<float>& lanes, const Field& field) { lanes = spread<kParts>(field.entry + block); }, p,
          batch.blocks);
      const int64_t end = at + length;
      if constexpr (kInStretches) {
        for (alignas(64) float t[kStretch]; end - at >= kStretch; at += kStretch) {
#pragma GCC unroll 1
          for (int i = 0; i < kStretch; i += kLanes) store(t + i, to_8_bits(x_at(at + i) * p.factor));
#pragma GCC unroll 1
          for (int i = 0; i < kStretch; i += kLanes) finish(at + i, load(t + i), p);
        }
        if (at == end) continue;
      }
      do {
        finish(at, formula.quotient(x_at(at), p), p);
      } while ((at += kLanes) < end);
    }
  }
}

struct Loops {
  void (*scan)(const void*, Batch&);
  void (*round)(const Job&, const Batch&);
};

template <class Kept, DType kDType, int kParts>
auto scan_for(const Rectangles& blocks) {
  return blocks.height == 1 ? scan_runs<Kept, kDType, kParts> : scan_rectangles<Kept, kDType, kParts>;
}

template <DType kDType, int kParts>
Loops loops_for(const Job& job, const Rectangles& blocks) {
  Loops loops{
      job.options.format.needs_both_ends() ? scan_for<Ends, kDType, kParts>(blocks)
                                           : scan_for<Magnitudes, kDType, kParts>(blocks),
      job.op == Op::kBlockQuant ? round_batch<BlockQuant, kParts> : round_batch<BlockFakeQuant, kParts>};
  // The scalar fallback would gain too little to repay the build time. Only floats are named with blocks
  // of half a word.
  if constexpr (kLanes > 1 && kDType != DType::kFloat16) {
    for_each_named_method([&]<int kIndex>() {
      constexpr Method kMethod = named_method(kIndex);
      if constexpr (kParts != 2 || kMethod.is_float) {
        if (job.op != Op::kBlockFakeQuant || !kMethod.matches(job.options, job.streams.mask)) return;
        loops.round = round_batch<BlockFakeQuant, kParts, kDType, kMethod>;
        if constexpr (kParts == 1 && kDType == DType::kBFloat16 &&
                      kMethod.quotient == Quotient::kReciprocalInput) {
          if (suits_stretches(job, blocks))
            loops.round = round_batch<BlockFakeQuant, kParts, kDType, kMethod, true>;
        }
      }
    });
  }
  return loops;
}

template <int kParts>
Loops loops_for(const Job& job, const Rectangles& blocks) {
  if (job.streams.in_dtype == DType::kFloat32) return loops_for<DType::kFloat32, kParts>(job, blocks);
  if (job.streams.in_dtype == DType::kBFloat16) return loops_for<DType::kBFloat16, kParts>(job, blocks);
  return loops_for<DType::kFloat16, kParts>(job, blocks);
}

// Choosing costs as much for one block as for kLanes, so longer runs go in longer batches. Memory is slow to
// start on each row of a taller batch, so its rows have 256 elements or more, even if it outgrows L2.
QK_INLINE int blocks_in_batch(const Rectangles& blocks) {
  const int width = static_cast<int>(blocks.width);
  if (blocks.height == 1 && width > 1) {
    return qk::clamp(8 * kBatchElements / width, 1, qk::at_least(kBatchElements / width, 32));
  }
  const int64_t fitting = 8 * kBatchElements / blocks.strip() * blocks.abreast();
  return static_cast<int>(qk::clamp<int64_t, int64_t>(fitting, ceil_div(256, width), kBatchBlocks));
}

// Calls visit(loops, batch, first) for each batch, where `first` is the index of its first block.
QK_INLINE void for_each_batch(const Job& job, const Rectangles& blocks, int64_t begin, int64_t end,
                              auto visit) {
  const Loops loops = blocks.width == 1           ? loops_for<kLanes>(job, blocks)
                      : blocks.width == kHalfWord ? loops_for<kHalves>(job, blocks)
                                                  : loops_for<1>(job, blocks);
  const int most = blocks_in_batch(blocks);
  Batch batch;
  batch.begin = blocks.origin(begin), batch.pitch = blocks.pitch();
  batch.height = static_cast<int>(blocks.height), batch.width = static_cast<int>(blocks.width);
  for (int64_t first = begin; first < end; first += batch.count, batch.begin += batch.to_next) {
    const int64_t left = qk::at_most(end - first, blocks.across - first % blocks.across);
    batch.count = static_cast<int>(qk::at_most<int64_t>(left, most));
    batch.to_next = blocks.origin(first + batch.count) - batch.begin;
    visit(loops, batch, first);
  }
}

QK_FLATTEN float measure_batches(const Job& job, const Rectangles& blocks, int64_t begin, int64_t end,
                                 float* amax) {
  int32_t most = 0;
  for_each_batch(job, blocks, begin, end, [&](const Loops& loops, Batch& batch, int64_t first) {
    loops.scan(job.streams.x, batch);
    for (int i = 0, count = batch.count; i < count; ++i) {
      most = qk::at_least(most, qk::reinterpret<int32_t>(amax[first + i] = batch.ranges.max.entry[i]));
    }
  });
  return qk::reinterpret<float>(most);
}

QK_FLATTEN void round_batches(const Job& job, const Rectangles& blocks, int64_t begin, int64_t end,
                              const float* amax) {
  const bool like_nvfp4 = job.options.is_float && job.options.format.tensor_scale != TensorScale::kNone;
  const float g = job.params[2].value<float>();
  for_each_batch(job, blocks, begin, end, [&](const Loops& loops, Batch& batch, int64_t first) {
    Range<const float*> ranges{batch.ranges.min.entry, batch.ranges.max.entry};
    if (amax) {
      ranges.min = ranges.max = amax + first;
      for (int i = 0; i < batch.count; i += kStep)
        prefetch_step(amax, DType::kFloat32, first + batch.count + i);
    } else {
      loops.scan(job.streams.x, batch);
    }
    if (job.options.format.rule == Rule::kSignedMax) break_ties(job.streams, batch);
    (like_nvfp4 ? choose_scales<true> : choose_scales<false>)(job, ranges, g, batch);
    if (job.op == Op::kBlockQuant) store_scales(job, first, batch);
    loops.round(job, batch);
  });
}

}  // namespace

extern const BatchKernels kBatchKernels = {measure_batches, round_batches};

}  // namespace qk::cpu::QK_ISA
