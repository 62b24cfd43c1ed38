// The ops for which scans_blocks() holds, on the CPU.
#pragma once

#include "cpu/run.h"

namespace qk::cpu {

// The loops over blocks [begin, end) of a job that has a fused_run(), compiled for one ISA. `amax` has an
// entry for each of the job's blocks, and a step's worth after those.
struct RunKernels {
  // Finds each block's greatest magnitude, and returns the greatest of those. NaN counts as the greatest.
  float (*measure)(const Job& job, int64_t begin, int64_t end, float* amax);
  // `amax` is null unless the blocks have been measured.
  void (*round)(const Job& job, int64_t begin, int64_t end, const float* amax);
};

void run_blocks(const Job& job, const Threads& threads);

}  // namespace qk::cpu
