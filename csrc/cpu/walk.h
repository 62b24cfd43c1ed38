// Walks a job's tiles and drives a kernel over them. This half is the same for every formula and ISA.
#pragma once

#include "cpu/schedule.h"
#include "cpu/tile.h"

namespace qk::cpu {

class Partials;

struct Work {
  const Job& job;
  const Cells& cells;
  const Schedule& schedule;
  Partials* partials;  // for a kernel that sums
};

// The other half: one formula, compiled for one ISA, with a thread's tables.
class Kernel {
 public:
  virtual void fill_tables(const Cells& cells, const Tile& tile) = 0;
  // Runs `steps` whole steps from the start of `streams`, taking them from `segments` in order. Meanwhile it
  // asks for the memory that lies `lookahead` elements further on.
  virtual void apply(const Segment* segments, int64_t steps, const Streams& streams, int64_t lookahead) = 0;

 protected:
  ~Kernel() = default;
};

// A kernel's running sums for one parameter, by the table entry that each step used.
struct TileSums {
  double by_cell[kTableEntries];
  double by_lane[kTableEntries];
};

// The streams from a later element on, which starts a word of the mask.
Streams advance(Streams streams, int64_t elements);

// Runs items [begin, end). `sums` has one for each of Job::sums, if the kernel keeps any.
void walk(const Work& work, int64_t begin, int64_t end, Kernel& kernel, TileSums* sums);

}  // namespace qk::cpu
