// The ops for which scans_blocks() holds, on the CPU.
#pragma once

#include "core/block_job.h"
#include "cpu/run.h"

namespace qk::cpu {

// The job's blocks, if they are rounded in batches.
std::optional<Rectangles> batched_rectangles(const Job& job);

// The loops over blocks [begin, end) of such a job, compiled for one ISA. `amax` has an entry for each of the
// job's blocks, and a step's worth after those.
struct BatchKernels {
  // Finds each block's greatest magnitude, and returns the greatest of those. NaN counts as the greatest.
  float (*measure)(const Job& job, const Rectangles& blocks, int64_t begin, int64_t end, float* amax);
  // `amax` is null unless the blocks have been measured.
  void (*round)(const Job& job, const Rectangles& blocks, int64_t begin, int64_t end, const float* amax);
};

void run_blocks(const Job& job, const Threads& threads);

}  // namespace qk::cpu
