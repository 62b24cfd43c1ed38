// Op::kFoldGradients.
#pragma once

#include "cuda/run.h"

namespace qk::cuda {

void run_fold_gradients(const Job& job, Stream stream);

}  // namespace qk::cuda
