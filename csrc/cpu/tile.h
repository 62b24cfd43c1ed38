// A tile is a stretch of elements whose prepared parameters fit in a table that stays in cache.
//
// Kernels take whole steps of 32 elements, aligned to the start of the tensor, whatever its shape: so no row
// has a tail, and a step owns one word of the mask. A step inside one cell broadcasts that cell's entry. A
// step across several loads an entry for each lane, from a second table spread out from the first.
#pragma once

#include "cpu/cells.h"

namespace qk::cpu {

inline constexpr int kStep = kMaskBits;
inline constexpr int kTableEntries = 2048;
inline constexpr int64_t kLookahead = 512;  // a step prefetches what lies this many elements on

// Consecutive steps that get their parameters in one way.
struct Segment {
  int32_t steps;
  int16_t entry;  // the cell that is broadcast, or the first of the lanes
  bool broadcast;
};

class Tile {
 public:
  // The most elements that a tile can have, wherever it starts; a multiple of kStep.
  static int64_t capacity(const Cells& cells);

  // Whether every step loads an entry for each lane.
  static bool all_lanes(const Cells& cells);

  // Moves to elements [begin, begin + length). False if the tables for the last place still serve.
  bool move(const Cells& cells, int64_t begin, int64_t length);

  // The segment of step `index` alone.
  Segment step(int64_t index) const;

  int64_t first_cell = -1;
  int cell_count = 0;
  int lane_count = 0;
  bool lanes_are_cells = false;         // then one table is enough, and cell_of_lane is unused
  int32_t cell_of_lane[kTableEntries];  // counted from first_cell
  Segment segments[kTableEntries];

 private:
  void cut(const Cells& cells, int64_t column, int64_t length);

  int64_t column_ = -1;
  int64_t length_ = 0;
};

}  // namespace qk::cpu
