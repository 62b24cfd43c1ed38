// The range of each group's elements in one batch.
#pragma once

#include <span>
#include <vector>

#include "core/job.h"

namespace qk::cpu {

// An observer's inner loops, compiled for one ISA.
struct RangeKernels {
  // `cells` runs of `run` elements, one after another. Run i goes into range i * stride.
  void (*include_cells)(const void* x, DType, int64_t cells, int64_t run, Range<float*> ranges,
                        int64_t stride);
  // `rows` of `width` elements. Column i goes into range i.
  void (*include_columns)(const void* x, DType, int64_t rows, int64_t width, Range<float*> ranges);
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

 private:
  Range<float*> from(int64_t group) { return {ends_.data() + group, ends_.data() + groups_ + group}; }
  void merge(int64_t group, const Ranges& other, int64_t other_group);

  void include(const char* x, DType dtype, std::span<const Loop> loops, int64_t group);
  void include_row(const char* x, DType dtype, const Loop& row, int64_t group);
  void include_columns(const char* x, DType dtype, int64_t rows, const Loop& row, int64_t group);

  int64_t groups_;
  std::vector<float> ends_;  // the minima, and then the maxima
};

}  // namespace qk::cpu
