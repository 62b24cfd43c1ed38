// The range of each group's elements in one batch.
#pragma once

#include <span>
#include <vector>

#include "core/job.h"

namespace qk::cpu {

// Elements to scan. An observer leaves out those that are not finite, and a block format must see them.
struct Scanned {
  const void* data;
  DType dtype;
  bool finite_only;

  Scanned from(int64_t index) const {
    return {static_cast<const char*>(data) + index * size_of(dtype), dtype, finite_only};
  }
};

// The inner loops of a scan and of an observer, compiled for one ISA.
struct RangeKernels {
  // `cells` runs of `run` elements, one after another. Run i goes into range i * stride.
  void (*include_cells)(Scanned x, int64_t cells, int64_t run, Range<float*> ranges, int64_t stride);
  // `rows` of `width` elements. Column i goes into range i.
  void (*include_columns)(Scanned x, int64_t rows, int64_t width, Range<float*> ranges);
  // Moves the state of `groups` groups on by their batch's ranges.
  void (*update)(const Job& job, const ObserverState& state, Range<const float*> batch, int64_t groups);
};

// Starts empty. A minimum does not depend on the order of its terms, so any split among threads gives the
// same bits.
class Ranges {
 public:
  explicit Ranges(int64_t groups);

  // Takes in all of the job's x. Its first parameter's strides say which group an element is in, counted
  // from `first_group`.
  void include(const Job& job, int64_t first_group);
  void merge(const Ranges& other);

  Range<const float*> ends() const { return {ends_.data(), ends_.data() + groups_}; }
  Range<float*> from(int64_t group) { return {ends_.data() + group, ends_.data() + groups_ + group}; }

 private:
  void merge(int64_t group, const Ranges& other, int64_t other_group);

  void include(Scanned x, std::span<const Loop> loops, int64_t group);
  void include_row(Scanned x, const Loop& row, int64_t group);
  void include_columns(Scanned x, int64_t rows, const Loop& row, int64_t group);

  int64_t groups_;
  std::vector<float> ends_;  // the minima, and then the maxima
};

}  // namespace qk::cpu
