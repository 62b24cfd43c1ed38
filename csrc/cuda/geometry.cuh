// How a tensor is shared out among the warps of the kernels in map.cuh.
//
// Finding and preparing a set of parameters takes about a hundred instructions, and a formula about ten. So a
// warp prepares its parameters once, and then takes a few tiles that use them, one in each turn.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/tile.cuh"

namespace qk::cuda {

inline constexpr int kMostTurns = 4;

// Memory is quickest when the running warps sweep it in order, and so when each takes little. On an H100 it
// is best to write 2 KB, or twice that if there is more arithmetic. But there must be warps to fill the GPU.
inline int turns_for(const Job& job) {
  const Streams& s = job.streams;
  const bool heavy = job.options.divide || s.codes || scans_blocks(job.op);
  const int best = s.out ? ceil_div(heavy ? 8 : 4, size_of(s.out_dtype)) : kMostTurns;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(job.size / kTileSize / thresholds.enough_warps, 1, std::min(best, kMostTurns)));
}

// Parameters change only at multiples of this.
inline int64_t cell_length(const Nest& nest) {
  const Loop& inner = nest.loops[nest.depth - 1];
  return nest.depth == 1 ? inner.shared() : std::gcd(inner.shared(), inner.extent);
}

// The tensor as a stack of slabs. A slab is a matrix, each of whose columns has one set of parameters. It is
// a whole batch of images with parameters for each channel, or 32 rows of a weight with blocks of (32, 1). A
// warp takes 128 columns, and goes down a band of their rows.
class Slabs {
 public:
  explicit Slabs(const Job& job) : by_column(cell_length(job.nest) % kPack != 0) {
    // Any loop along which the parameters repeat can give the rows. The one that gives most is best.
    int64_t period = 1;
    for (int d = job.nest.depth - 1; d >= 0; period *= job.nest.loops[d--].extent) {
      const Loop& loop = job.nest.loops[d];
      const int64_t size = period * (d == 0 ? loop.shared() : std::gcd(loop.shared(), loop.extent));
      const int64_t pitch = std::lcm(period, kRowLength), rows = std::min<int64_t>(size / pitch, kMostRows);
      if (rows <= rows_ || pitch > kLongestPitch || (size % kRowLength != 0 && size < job.size)) continue;
      rows_ = rows, size_ = size, pitch_ = pitch;
    }
    if (rows_ == 0) return;
    band_ = turns_for(job) * kRows * pitch_;
    across_ = Divisor(pitch_ / kRowLength);
    bands_ = Divisor(ceil_div(size_, band_));
    warps_ = ceil_div(job.size, size_) * bands_.value() * across_.value();
  }

  // How many whole rows a slab has, as far as a warp could use them.
  int rows() const { return rows_; }
  int64_t warps() const { return warps_; }

  // The calling warp's first tile, in a tensor that stops at `end`. The warps go from the last tile to the
  // first, since the kernel before has most likely left the last ones in the cache.
  __device__ __forceinline__ Tile first_tile(int64_t end) const {
    ShortIndex slab = gridDim.x * kBlockWarps - 1 - warp_index();
    const ShortIndex column = across_.take_digit(slab) * kRowLength;
    const int64_t within = int64_t{bands_.take_digit(slab)} * band_ + column, begin = slab * size_ + within;
    return {begin, pitch_,
            ShortIndex(clamp<int64_t, int64_t>(at_most(size_ - within, end - begin), 0, band_))};
  }

  bool by_column;  // otherwise a pack's four columns have the same parameters

 private:
  static constexpr int kMostRows = 8 * kRows;
  static constexpr int64_t kLongestPitch = INT32_MAX / kMostRows;

  int rows_ = 0;
  int64_t size_ = 0, warps_ = 0;
  ShortIndex pitch_ = 0, band_ = 0;
  Divisor across_, bands_;
};

// The tensor as a row of cells, for parameters that do not repeat. A warp takes a span of neighbouring tiles.
// Its lanes first prepare a table, with an entry for each cell that the span touches.
class Spans {
 public:
  // A table has room for `capacity` entries.
  Spans(const Job& job, int capacity) : cell_(cell_length(job.nest)), span_(turns_for(job) * kTileSize) {
    while (span_ >= kTileSize && ceil_div(span_, cell_.value()) >= capacity) span_ /= 2;
    if (!fit()) return;
    ragged = cell_.value() % kPack != 0;
    clipped_ = std::min<int64_t>(cell_.value(), span_);
    reciprocal_ = UINT32_MAX / clipped_ + 1;
  }

  // False if the cells are so short that one tile would overflow the table.
  bool fit() const { return span_ >= kTileSize; }
  int64_t warps(int64_t end) const { return ceil_div(end, span_); }

  // A span sees at most one end of a cell that is longer than itself. Such a cell is therefore treated as if
  // it had the span's length, which keeps every offset small enough to divide with one multiplication.
  struct Span {
    Tile first_tile;
    int64_t first_cell;
    ShortIndex phase;  // how far into its first cell the span begins
    int cells;
  };
  __device__ __forceinline__ Span span(int64_t end) const {
    const int64_t begin = int64_t{warp_index()} * span_;
    int64_t cell = begin;
    const ShortIndex phase = at_least<int64_t>(cell_.take_digit(cell) - (cell_.value() - clipped_), 0);
    const ShortIndex length = clamp<int64_t, int64_t>(end - begin, 0, span_);
    return {{begin, kRowLength, length}, cell, phase, int(entry(phase + span_ - 1)) + 1};
  }

  // The entry for the element that is `offset` past the start of the first cell.
  __device__ ShortIndex entry(ShortIndex offset) const { return __umulhi(offset, reciprocal_); }
  __device__ int64_t cell_begin(int64_t cell) const { return cell * cell_.value(); }

  bool ragged = false;  // a pack may lie across cells

 private:
  Divisor cell_;
  ShortIndex span_, clipped_ = 0, reciprocal_ = 0;
};

}  // namespace qk::cuda
