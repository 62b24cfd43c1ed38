// A batch of blocks, and the scans that find their ranges. block_kernels.cpp includes this for each ISA.
#pragma once

#include "core/block_job.h"
#include "cpu/streams.h"
#include "cpu/tile.h"

namespace qk::cpu::QK_ISA {
namespace {

constexpr int kBatchElements = 2048;
constexpr int kBatchBlocks = 512;
constexpr int kHalves = kLanes > kHalfWord ? 2 : 1;  // in one Vec

struct Field {
  alignas(64) float entry[kBatchBlocks];
};

// Blocks that lie side by side. `begin`, `pitch` and `to_next` count elements.
struct Batch {
  int64_t begin, pitch, to_next;
  int count, height, width;
  Range<Field> ranges;
  Block<Field> blocks;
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

// What a scan keeps of each lane, for a rule that needs both ends.
struct Ends {
  Range<Vec<float>> range;

  static QK_INLINE Ends of(Vec<float> x) {
    const Vec<float> ordered = lesser_number(x, Vec<float>(INFINITY));
    return {{ordered, ordered}};
  }
  QK_INLINE void include(Vec<float> x) { range.include_any(x); }
  QK_INLINE Range<Vec<float>> as_range() const { return range; }

  // kLanes blocks, on their way to a lane each.
  struct Folds {
    Register<float> least[kLanes], most[kLanes];

    template <int kParts>
    QK_INLINE void put(int block, const Ends& lanes) {
      fold_parts<kParts>(lanes.range.min, least + block, kLesser);
      fold_parts<kParts>(lanes.range.max, most + block, kGreater);
    }
    QK_INLINE Ends by_lane() const {
      return {{fold_each<float>(least, kLesser), fold_each<float>(most, kGreater)}};
    }
  };
};

// The same for any other rule. As integers, magnitudes keep their order, and NaN lies above them all.
struct Magnitudes {
  Vec<int32_t> bits;

  static QK_INLINE Magnitudes of(Vec<float> x) { return {reinterpret<int32_t>(abs(x))}; }
  QK_INLINE void include(Vec<float> x) { bits = at_least(bits, of(x).bits); }
  QK_INLINE Range<Vec<float>> as_range() const {
    return {reinterpret<float>(bits), reinterpret<float>(bits)};
  }

  struct Folds {
    Register<int32_t> most[kLanes];

    template <int kParts>
    QK_INLINE void put(int block, const Magnitudes& lanes) {
      fold_parts<kParts>(lanes.bits, most + block, kGreater);
    }
    QK_INLINE Magnitudes by_lane() const { return {fold_each<int32_t>(most, kGreater)}; }
  };
};

// Calls scan(at) for kLanes blocks from `first` on, and gives each a lane of the result. kParts is how many
// lie across one Vec, if that is more than one. Blocks one element wide have their lanes from the start.
template <class Kept, int kParts>
QK_INLINE Kept by_lane(const Batch& batch, int first, auto scan) {
  int64_t at = batch.begin + int64_t{first} * batch.width;
  if constexpr (kParts == kLanes) {
    return scan(at);
  } else {
    const int count = qk::at_most(batch.count - first, kLanes), length = kParts > 1 ? kLanes : batch.width;
    typename Kept::Folds folds;
    for (int block = 0; block < count; block += kParts, at += length)
      folds.template put<kParts>(block, scan(at));
    for (int block = count; block < kLanes; block += kParts)
      folds.template put<kParts>(block, Kept::of(1.0f));
    return folds.by_lane();
  }
}

template <class Kept, DType kDType>
QK_INLINE Kept scan_run(const void* x, int64_t at, int length) {
  Kept lanes = Kept::of(load_input<float>(x, kDType, at));
  for (int i = kLanes; i < length; i += kLanes) lanes.include(load_input<float>(x, kDType, at + i));
  return lanes;
}

QK_INLINE void keep(Batch& batch, int first, Range<Vec<float>> range) {
  store(batch.ranges.min.entry + first, range.min);
  store(batch.ranges.max.entry + first, range.max);
}

template <class Kept, DType kDType, int kParts>
QK_FLATTEN void scan_runs(const void* x, Batch& batch) {
  const int length = kParts > 1 ? kLanes : batch.width;
  const auto scan = [&](int64_t at) {
    if (kParts > 1) prefetch_step(x, kDType, at + kLookahead);
    if (kDType == DType::kFloat32 || length < 2 * Candidates::kCount)
      return scan_run<Kept, kDType>(x, at, length);
    const Candidates candidates(static_cast<const uint16_t*>(x) + at, length);
    return scan_run<Kept, kDType>(candidates.bits, 0, Candidates::kCount);
  };
  for (int first = 0; first < batch.count; first += kLanes) {
    keep(batch, first, by_lane<Kept, kParts>(batch, first, scan).as_range());
  }
}

// This takes a few rows at a time, so that the prefetchers can follow each.
template <class Kept, DType kDType, int kParts>
QK_FLATTEN void scan_rectangles(const void* x, Batch& batch) {
  constexpr int kRows = 16;
  const int length = kParts > 1 ? kLanes : batch.width;
  const int64_t pitch = batch.pitch;
  for (int top = 0; top < batch.height; top += kRows) {
    const int bottom = qk::at_most(top + kRows, batch.height);
    const auto scan = [&](int64_t at) {
      Kept lanes = scan_run<Kept, kDType>(x, at + top * pitch, length);
      for (int64_t row = at + (top + 1) * pitch; row < at + bottom * pitch; row += pitch) {
        for (int i = 0; i < length; i += kLanes) lanes.include(load_input<float>(x, kDType, row + i));
      }
      return lanes;
    };
    for (int first = 0; first < batch.count; first += kLanes) {
      Kept found = by_lane<Kept, kParts>(batch, first, scan);
      if (top > 0) {
        found.include(load(batch.ranges.min.entry + first));
        found.include(load(batch.ranges.max.entry + first));
      }
      keep(batch, first, found.as_range());
    }
  }
}

QK_FLATTEN void break_ties(const Streams& s, Batch& batch) {
  float *const min = batch.ranges.min.entry, *const max = batch.ranges.max.entry;
  const int64_t along = batch.height > 1 ? batch.pitch : 1;
  for (int first = 0; first < batch.count; first += kLanes) {
    for (uint32_t ties = to_bits(load(min + first) + load(max + first) == 0.0f); ties; ties &= ties - 1) {
      const int i = first + __builtin_ctz(ties);
      min[i] = max[i] = first_peak(s, batch.begin + int64_t{i} * batch.width, along, {min[i], max[i]}).max;
    }
  }
}

}  // namespace
}  // namespace qk::cpu::QK_ISA
