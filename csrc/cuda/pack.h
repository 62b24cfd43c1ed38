// Op::kPack and Op::kUnpack.
#pragma once

#include "cuda/run.h"

namespace qk::cuda {

void run_packing(const Job& job, Stream stream);

}  // namespace qk::cuda
