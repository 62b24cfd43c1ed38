// The order in which a tensor's tiles are visited. It depends on the shape alone, never on the thread count.
//
// Parameters often repeat: every pixel of a channels_last image uses the same ones. So the tensor is seen as
// slabs, a slab as repeats of a period, and a period as tiles. One tile's table then serves every repeat.
// With no repeats, the slab and the period are the whole tensor.
#pragma once

#include "cpu/cells.h"

namespace qk::cpu {

// A thread's unit of work: one tile, over several repeats.
struct Item {
  int64_t origin, length;      // the tile's first place in its slab; no work if the length is not positive
  int64_t begin, stride, end;  // the places to visit. The last may be cut short by `end`
};

class Schedule {
 public:
  Schedule(const Job& job, const Cells& cells);

  int64_t items() const { return slabs_ * tiles_ * groups_; }
  Item item(int64_t index) const;

  // Whether the cells are short and tiles seldom repeat, as in a depthwise weight. Spreading a tile's table
  // out to the lanes would then be a pass of its own, during which memory stands idle.
  bool looks_up() const { return looks_up_; }

  // How many items are worth waking a thread for.
  int64_t grain() const;
  // No item's tile has more cells.
  int most_cells() const { return most_cells_; }

 private:
  int64_t size_, slab_, period_, tile_, repeats_per_group_;
  int64_t slabs_, tiles_, groups_;
  int most_cells_;
  bool looks_up_;
};

}  // namespace qk::cpu
