// The CUDA back end's entry point. It never allocates, copies or waits, so it can be captured in a graph.
#pragma once

#include "core/job.h"

struct CUstream_st;

namespace qk::cuda {

using Stream = CUstream_st*;

// The sizes at which the kernels change their ways. Tests lower them, so that small jobs go as large ones do.
inline struct Thresholds {
  int64_t enough_warps = 1 << 13;  // to fill the largest GPU about twice
  int64_t longest_short_index = INT32_MAX;
} thresholds;

// The device memory that run() needs for this job, once it has its streams. It is bounded, but for a
// format's: 8 bytes for each block that it scans apart from rounding it, or the flags of ragged blocks.
int64_t workspace_bytes(const Job& job);

// Queues the job on the current device. Throws std::runtime_error if a launch fails.
void run(const Job& job, void* workspace, Stream stream);

}  // namespace qk::cuda
