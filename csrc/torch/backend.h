// What joins the ops to a native back end. Each library links ops.cpp with its own definitions of the first
// three.
#pragma once

#include "core/job.h"
#include "torch/tensor.h"

namespace qk {

// `fresh_bytes` is the size of the output if it was allocated for this job, and otherwise 0.
void launch(const Job& job, Device device, int64_t fresh_bytes);

// Whether launch() needs no tensor scale from its caller for this job.
bool finds_tensor_scale(const Job& job);

// Whether launches on the device now go into a CUDA graph.
bool is_capturing(Device device);

void register_kernels(torch::stable::detail::StableLibrary& library);

}  // namespace qk
