#include "cpu/schedule.h"

#include <algorithm>
#include <numeric>

#include "cpu/run.h"
#include "cpu/tile.h"

namespace qk::cpu {
namespace {

constexpr int64_t kItemElements = 1 << 15;
constexpr int64_t kLanesInCache = 512;  // a table of this many stays in L1 beside the streams
constexpr int64_t kLongRun = 512;       // from here, filling tables costs too little to be worth saving
constexpr int64_t kManyRepeats = 8;     // these repay cutting a tile anew, and spreading its table

struct Repetition {
  int64_t slab, period;
};

// The loop that repeats the same parameters most often, among those that keep steps aligned.
Repetition find_repetition(const Job& job, const Cells& cells) {
  const int64_t whole = ceil_div(job.size, kStep) * kStep;
  Repetition best{whole, whole};
  if (cells.run() >= kLongRun) return best;

  const Nest& nest = job.nest;
  int64_t inside = nest.loops[nest.depth - 1].extent;
  for (int d = nest.depth - 2; d >= 0; inside *= nest.loops[d--].extent) {
    const Loop& loop = nest.loops[d];
    const int64_t repeats = loop.shared();
    // A short last block would put the slabs after it out of line; the outermost loop has none after it.
    if (d > 0 && repeats != loop.extent) continue;
    const int64_t slab = repeats * inside >= job.size ? whole : repeats * inside;
    int64_t period = std::lcm(inside, kStep);
    period *= std::max<int64_t>(1, std::min(kLanesInCache, slab / 16) / period);
    if (slab % kStep == 0 && slab / period > best.slab / best.period) best = {slab, period};
  }
  return best;
}

// A step then touches at most 8 cells, and 16 lanes at most 4: as many as one register holds on any ISA.
bool can_look_up(const Cells& cells) { return cells.run() >= 4 && cells.row() % cells.run() == 0; }

// Tiles that start at the same place in a row have one shape, which is then worked out once.
int64_t tile_length(const Cells& cells, bool looks_up, bool repeats_often) {
  const int64_t longest = std::min(Tile::capacity(cells), kItemElements);
  const bool has_lane_table = Tile::all_lanes(cells) && !looks_up;
  if (has_lane_table && repeats_often) return kLanesInCache;
  const int64_t wanted = has_lane_table ? kLanesInCache : longest;
  const int64_t unit = cells.row() <= longest ? std::lcm(cells.row(), kStep) : kStep;
  return unit <= longest ? std::max(unit, wanted / unit * unit) : wanted;
}

}  // namespace

Schedule::Schedule(const Job& job, const Cells& cells) : size_(job.size) {
  const Repetition repetition = find_repetition(job, cells);
  slab_ = repetition.slab;
  period_ = repetition.period;
  const bool repeats_often = slab_ / period_ >= kManyRepeats;
  looks_up_ = !repeats_often && Tile::all_lanes(cells) && can_look_up(cells);
  tile_ = std::min(tile_length(cells, looks_up_, repeats_often), period_);
  repeats_per_group_ = period_ == slab_ ? 1 : kItemElements / tile_;
  slabs_ = ceil_div(size_, slab_);
  tiles_ = ceil_div(period_, tile_);
  groups_ = ceil_div(slab_, period_ * repeats_per_group_);
  most_cells_ =
      static_cast<int>(std::min<int64_t>(kTableEntries, tile_ / (cells.row() / cells.per_row()) + 4));
}

Item Schedule::item(int64_t index) const {
  const int64_t group = index % groups_, tile = index / groups_ % tiles_, slab = index / groups_ / tiles_;
  const int64_t group_begin = slab * slab_ + group * repeats_per_group_ * period_;
  const int64_t origin = slab * slab_ + tile * tile_;
  return {.origin = origin,
          .length = std::min({tile_, period_ - tile * tile_, size_ - origin}),
          .begin = group_begin + tile * tile_,
          .stride = period_,
          .end = std::min({group_begin + repeats_per_group_ * period_, (slab + 1) * slab_, size_})};
}

int64_t Schedule::grain() const { return ceil_div(items(), std::max<int64_t>(1, size_ / kThreadElements)); }

}  // namespace qk::cpu
