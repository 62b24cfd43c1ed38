// The two ways to run Op::kObserve.
#pragma once

#include "cuda/run.h"

namespace qk::cuda {

// The whole job in one kernel, for groups that are aligned rows of a moderate length.
bool observes_rows(const Job& job);
void observe_rows(const Job& job, Stream stream);

// Any other layout. This only moves the state on, and leaves fake_quant to the caller.
int64_t observe_workspace_bytes(const Job& job);
void observe_groups(const Job& job, void* workspace, Stream stream);

// The same kernels and workspace, for a block format. They put each block's range in `ranges`.
void find_ranges(const Job& job, Range<float*> ranges, void* workspace, Stream stream);

}  // namespace qk::cuda
