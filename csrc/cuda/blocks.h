// The two ways to run an op for which scans_blocks() holds.
#pragma once

#include "cuda/run.h"

namespace qk::cuda {

// The whole job in one kernel, for aligned blocks that are Rectangles and not too large.
bool rounds_at_once(const Job& job);
void round_at_once(const Job& job, Stream stream);

// For any other job that has its ranges: finish_block() on each.
void finish_blocks(const Job& job, Stream stream);

}  // namespace qk::cuda
