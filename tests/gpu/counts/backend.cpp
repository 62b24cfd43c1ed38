// Takes over the ops on CPU tensors. It plans each call as the CUDA back end does, and hands the launches to
// Python, which runs their machine code.

#include "torch/backend.h"

#include <cuda_runtime.h>

#include <cstdlib>
#include <vector>

#include "cuda/run.h"

extern "C" {
void (*on_launch)(const void* kernel, unsigned blocks, unsigned threads, const void* arguments, size_t bytes);
}

namespace shim {

void launch(const void* kernel, unsigned blocks, unsigned threads, std::span<const std::byte> arguments,
            const std::function<void()>&) {
  on_launch(kernel, blocks, threads, arguments.data(), arguments.size());
}

// The kernels' source is compiled here only for its names.
void wait_for_block() { std::abort(); }
const uint64_t* exchange(unsigned, uint64_t) { std::abort(); }

}  // namespace shim

namespace qk {

void launch(const Job& planned, Device, int64_t) {
  Job job = planned;
  // The planner has learnt these from values that it could not have read on a GPU.
  job.options.small_ratio &= !job.params[0].data;
  job.options.no_offset &= !job.params[2].data && !job.params[4].data;
  std::vector<uint4> workspace(ceil_div(cuda::workspace_bytes(job), sizeof(uint4)));
  cuda::run(job, workspace.data(), nullptr);
}

bool finds_tensor_scale(const Job&) { return false; }

bool is_capturing(Device) { return false; }

STABLE_TORCH_LIBRARY_IMPL(qk, CPU, library) { register_kernels(library); }

}  // namespace qk
