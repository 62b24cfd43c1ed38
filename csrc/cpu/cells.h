// A cell is a run of neighbouring elements that share every parameter: a channel of an NCHW image, a group
// of 32 weights, or a single element where the last axis is the channel.
#pragma once

#include "core/job.h"

namespace qk::cpu {

class Cells {
 public:
  explicit Cells(const Job& job);

  // Elements come in rows, and a row is cut into cells of `run` elements, the last of which may be short.
  int64_t run() const { return run_; }
  int64_t row() const { return row_; }
  int64_t per_row() const { return per_row_; }
  int64_t cell_of(int64_t element) const { return element / row_ * per_row_ + element % row_ / run_; }

  // Parameter p for `count` cells from `first`. Cells past the last wrap around. The values are copied to
  // `room`, unless the parameter has them in a row already.
  template <class T>
  const T* gather(int p, int64_t first, int count, T* room) const;
  // The same, giving where each value lies in the parameter.
  void locate(int p, int64_t first, int count, int64_t* offsets) const;

 private:
  template <class Visitor>
  void for_each_line(int p, int64_t first, int count, Visitor visit) const;

  const Parameter* params_;
  int64_t run_, row_, per_row_;
  int depth_;
  Loop loops_[Nest::kMaxDepth];  // over cells
};

}  // namespace qk::cpu
