// The two ways to run an op for which scans_blocks() holds.
#pragma once

#include "cuda/run.h"

namespace qk::cuda {

// The whole job in one pass over x, for blocks that are not too large.
bool rounds_at_once(const Job& job);
int64_t round_workspace_bytes(const Job& job);
void round_at_once(Job job, void* workspace, Stream stream);

// For any other job that has its ranges: finish_block() on each.
void finish_blocks(const Job& job, Stream stream);

}  // namespace qk::cuda
