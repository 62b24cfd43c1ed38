// The CUDA back end's entry point. It never allocates, copies or waits, so it can be captured in a graph.
#pragma once

#include "core/job.h"

struct CUstream_st;

namespace qk::cuda {

using Stream = CUstream_st*;

// The device memory that run() needs for this job, once it has its streams; bounded, whatever its size.
int64_t workspace_bytes(const Job& job);

// Queues the job on the current device. Throws std::runtime_error if a launch fails.
void run(const Job& job, void* workspace, Stream stream);

}  // namespace qk::cuda
