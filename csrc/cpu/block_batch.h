// A batch of blocks, and the scans that find their ranges. block_kernels.cpp includes this for each ISA.
#pragma once

#include "core/block_job.h"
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

}  // namespace
}  // namespace qk::cpu::QK_ISA
