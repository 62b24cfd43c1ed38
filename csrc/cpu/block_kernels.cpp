// The fused loops of the block formats. Like kernels.cpp, this is compiled once for each ISA, and all that it
// emits must lie in that ISA's namespace.
//
// Blocks go in batches that stay in the nearest cache. A batch is scanned, with a register for each block.
// Those are folded so that each block has a lane, and kLanes blocks then choose their scales at once. Last,
// the elements are rounded, while the next batch is fetched.

#include QK_ISA_HEADER

#include "core/block_job.h"
#include "core/formula.h"
#include "cpu/blocks.h"
#include "cpu/streams.h"
#include "cpu/tile.h"

namespace qk::cpu::QK_ISA {
namespace {

constexpr int kBatchElements = 2048;
constexpr int kBatchBlocks = kBatchElements / kShortestRun;
constexpr int kHalves = kLanes > kShortestRun ? 2 : 1;  // the shortest blocks in one Vec

struct Column {
  alignas(64) float entry[kBatchBlocks];
};

struct Batch {
  int64_t begin;  // an element
  int count, run;
  Range<Column> ranges;
  Block<Column> blocks;
};

// A long run of 16-bit floats, as three Vecs that hold its least and greatest elements, and a NaN if it has
// one. As integers, which take no unpacking and half the registers, the floats of either sign are in order of
// magnitude. So each end is the greatest signed integer, or else the greatest or least unsigned one.
struct Candidates {
  static constexpr int kCount = 3 * kLanes;
  uint16_t bits[kCount];

  QK_INLINE Candidates(const uint16_t* run, int length) {
    using U = Register<uint16_t>;
    using S = Register<int16_t>;
    constexpr int kWidth = sizeof(U) / 2;
    const auto at = [&](int i) {
      U value;
      __builtin_memcpy(&value, run + i, sizeof value);
      return value;
    };
    U least = at(0), most = least, most_signed = least;
    for (int step = 0; step < length; step += kLanes) {
      for (int i = 0; i < kLanes; i += kWidth) {
        const U value = at(step + i);
        least = kLesser(value, least);
        most = kGreater(value, most);
        most_signed = U(kGreater(S(value), S(most_signed)));
      }
    }
    const U found[] = {least, most, most_signed};
    for (int i = 0; i < kCount; i += kWidth) __builtin_memcpy(bits + i, found + i / kLanes, sizeof(U));
  }
};

// kParts is how many blocks lie in one Vec, if that is more than one.
template <DType kDType, int kParts>
QK_INLINE void fold_blocks(const void* x, const Batch& batch, int first, auto start, auto include,
                           auto finish) {
  const int count = qk::at_most(batch.count - first, kLanes), length = kParts > 1 ? kLanes : batch.run;
  int64_t at = batch.begin + int64_t{first} * batch.run;
  for (int block = 0; block < count; block += kParts, at += length) {
    if (kParts > 1) prefetch_step(x, kDType, at + kLookahead);
    const auto fold_run = [&](const void* data, int64_t begin, int count) {
      auto so_far = start(load_input<float>(data, kDType, begin));
      for (int i = kLanes; i < count; i += kLanes)
        include(so_far, load_input<float>(data, kDType, begin + i));
      finish(so_far, block);
    };
    if (kDType != DType::kFloat32 && length >= 2 * Candidates::kCount) {
      fold_run(Candidates(static_cast<const uint16_t*>(x) + at, length).bits, 0, Candidates::kCount);
    } else {
      fold_run(x, at, length);
    }
  }
  for (int block = count; block < kLanes; block += kParts) finish(start(Vec<float>(1.0f)), block);
}

// As integers, magnitudes keep their order, and NaN lies above them all.
template <DType kDType, int kParts>
QK_FLATTEN void find_magnitudes(const void* x, Batch& batch) {
  const auto bits = [](Vec<float> lanes) { return reinterpret<int32_t>(abs(lanes)); };
  for (int first = 0; first < batch.count; first += kLanes) {
    Register<int32_t> most[kLanes];
    fold_blocks<kDType, kParts>(
        x, batch, first, bits,
        [&](Vec<int32_t>& so_far, auto lanes) { so_far = at_least(so_far, bits(lanes)); },
        [&](Vec<int32_t> so_far, int block) { fold_parts<kParts>(so_far, most + block, kGreater); });
    const Vec<float> amax = reinterpret<float>(fold_each<int32_t>(most, kGreater));
    store(batch.ranges.min.entry + first, amax);
    store(batch.ranges.max.entry + first, amax);
  }
}

template <DType kDType, int kParts>
QK_FLATTEN void find_ranges(const void* x, Batch& batch) {
  using Ends = Range<Vec<float>>;
  const auto start = [](Vec<float> lanes) {
    const Vec<float> ordered = lesser_number(lanes, Vec<float>(INFINITY));
    return Ends{ordered, ordered};
  };
  for (int first = 0; first < batch.count; first += kLanes) {
    Register<float> least[kLanes], most[kLanes];
    fold_blocks<kDType, kParts>(
        x, batch, first, start, [](Ends& so_far, auto lanes) { so_far.include_any(lanes); },
        [&](const Ends& so_far, int block) {
          fold_parts<kParts>(so_far.min, least + block, kLesser);
          fold_parts<kParts>(so_far.max, most + block, kGreater);
        });
    store(batch.ranges.min.entry + first, fold_each<float>(least, kLesser));
    store(batch.ranges.max.entry + first, fold_each<float>(most, kGreater));
  }
}

QK_FLATTEN void break_ties(const Streams& s, Batch& batch) {
  float *const min = batch.ranges.min.entry, *const max = batch.ranges.max.entry;
  for (int first = 0; first < batch.count; first += kLanes) {
    for (uint32_t ties = to_bits(load(min + first) + load(max + first) == 0.0f); ties; ties &= ties - 1) {
      const int i = first + __builtin_ctz(ties);
      min[i] = max[i] = first_peak(s, batch.begin + int64_t{i} * batch.run, 1, {min[i], max[i]}).max;
    }
  }
}

// NVFP4's blocks are so short that this would take a fifth of its time, if it tested every option.
template <bool kLikeNvfp4>
QK_FLATTEN void choose_scales(const Job& job, Range<const float*> ranges, float g, Batch& batch) {
  Options options = job.options;
  if (kLikeNvfp4) {
    options.is_float = true;
    options.format.rule = Rule::kAbsmax;
    options.format.storage = Storage::kE4M3;
    options.format.offset = Offset::kNone;
  }
  const Blocks format(options);
  for (int first = 0; first < batch.count; first += kLanes) {
    if (kLikeNvfp4) ranges.min = ranges.max;
    const auto chosen = format.choose<Vec<float>>({load(ranges.min + first), load(ranges.max + first)}, g);
    const auto keep = [&](Column& column, Vec<float> lanes) { store(column.entry + first, lanes); };
    Blocks::each_field(keep, batch.blocks, chosen);
    keep(batch.blocks.stored_scale, chosen.stored_scale);
  }
}

QK_FLATTEN void store_scales(const Job& job, int64_t first, const Batch& batch) {
  const BlockResults results = job.blocks;
  for (int i = 0; i < batch.count; ++i) {
    Block<float> block;
    Blocks::each_field([&](float& field, const Column& column) { field = column.entry[i]; }, block,
                       batch.blocks);
    block.stored_scale = batch.blocks.stored_scale.entry[i];
    store_block(results, job.options.format.offset, first + i, block);
  }
}

// kDType and kMethod are known unless the first is kNone.
template <class Formula, int kParts, DType kDType = DType::kNone, Method kMethod = Method{}>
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

  const int count = batch.count, length = kParts > 1 ? kLanes : batch.run;
  const int64_t next_batch = int64_t{count} * batch.run;
  int64_t at = batch.begin;
  [[maybe_unused]] uint32_t inside = 0;
  for (int block = 0; block < count; block += kParts) {
    BlockParams<Vec<float>> p;
    Blocks::each_field(
        [&](Vec<float>& field, const Column& column) { field = spread<kParts>(column.entry + block); }, p,
        batch.blocks);
    const int64_t end = at + length;
    do {
      prefetch_step(s.x, s.in_dtype, at + next_batch);
      prefetch_step(s.out, s.out_dtype, at + kBatchElements / 4);
      if constexpr (const auto y = formula(load_input<float>(s.x, s.in_dtype, at), p); HasFlag<decltype(y)>) {
        store_output(s, at, y.value);
        if (s.mask) {
          const int lane = kLanes == kMaskBits ? 0 : uint64_t(at) % kMaskBits;
          s.mask[uint64_t(at) / kMaskBits] = inside = (lane ? inside : 0) | to_bits(y.inside) << lane;
        }
      } else {
        store(static_cast<uint8_t*>(s.out) + at, y);
      }
    } while ((at += kLanes) < end);
  }
}

struct Loops {
  void (*scan)(const void*, Batch&);
  void (*round)(const Job&, const Batch&);
};

template <DType kDType, int kParts>
Loops loops_for(const Job& job) {
  Loops loops{
      job.options.format.needs_both_ends() ? find_ranges<kDType, kParts> : find_magnitudes<kDType, kParts>,
      job.op == Op::kBlockQuant ? round_batch<BlockQuant, kParts> : round_batch<BlockFakeQuant, kParts>};
  // The scalar fallback would gain too little to repay the build time. Only floats are named with short
  // blocks.
  if constexpr (kLanes > 1 && kDType != DType::kFloat16) {
    for_each_named_method([&]<int kIndex>() {
      constexpr Method kMethod = named_method(kIndex);
      if constexpr (kParts == 1 || kMethod.is_float) {
        if (job.op != Op::kBlockFakeQuant || !kMethod.matches(job.options, job.streams.mask)) return;
        loops.round = round_batch<BlockFakeQuant, kParts, kDType, kMethod>;
      }
    });
  }
  return loops;
}

template <int kParts>
Loops loops_for(const Job& job) {
  if (job.streams.in_dtype == DType::kFloat32) return loops_for<DType::kFloat32, kParts>(job);
  if (job.streams.in_dtype == DType::kBFloat16) return loops_for<DType::kBFloat16, kParts>(job);
  return loops_for<DType::kFloat16, kParts>(job);
}

// Calls visit(loops, batch, first) for each batch, where `first` is the index of its first block.
QK_INLINE void for_each_batch(const Job& job, int64_t begin, int64_t end, auto visit) {
  Batch batch;
  batch.run = static_cast<int>(job.size / job.observation.groups);
  const Loops loops = batch.run == kShortestRun ? loops_for<kHalves>(job) : loops_for<1>(job);
  // Choosing costs as much for one block as for kLanes, so longer blocks go in longer batches.
  const int64_t most =
      qk::clamp(8 * kBatchElements / batch.run, 1, qk::at_least(kBatchElements / batch.run, 32));
  for (int64_t first = begin; first < end; first += most) {
    batch.begin = first * batch.run;
    batch.count = static_cast<int>(qk::at_most(end - first, most));
    visit(loops, batch, first);
  }
}

QK_FLATTEN float measure_runs(const Job& job, int64_t begin, int64_t end, float* amax) {
  int32_t most = 0;
  for_each_batch(job, begin, end, [&](const Loops& loops, Batch& batch, int64_t first) {
    loops.scan(job.streams.x, batch);
    for (int i = 0, count = batch.count; i < count; ++i) {
      most = qk::at_least(most, qk::reinterpret<int32_t>(amax[first + i] = batch.ranges.max.entry[i]));
    }
  });
  return qk::reinterpret<float>(most);
}

QK_FLATTEN void round_runs(const Job& job, int64_t begin, int64_t end, const float* amax) {
  const bool like_nvfp4 = job.options.is_float && job.options.format.tensor_scale != TensorScale::kNone;
  const float g = job.params[2].value<float>();
  for_each_batch(job, begin, end, [&](const Loops& loops, Batch& batch, int64_t first) {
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

extern const RunKernels kRunKernels = {measure_runs, round_runs};

}  // namespace qk::cpu::QK_ISA
