#pragma once

#include "cuda/run.h"

namespace qk::cuda {

int64_t lsq_workspace_bytes(const Job& job);
void run_lsq(const Job& job, void* workspace, Stream stream);

}  // namespace qk::cuda
