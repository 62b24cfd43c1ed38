// The CPU back end, on torch's threads.

#include "cpu/blocks.h"
#include "cpu/pages.h"
#include "cpu/run.h"
#include "torch/backend.h"

namespace qk {
namespace {

int thread_count() {
  uint32_t count;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&count));
  return static_cast<int>(count);
}

void parallel_for(int64_t begin, int64_t end, int64_t grain, cpu::Threads::Task task, void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(begin, end, grain, task, context));
}

}  // namespace

void launch(const Job& job, Device, int64_t fresh_bytes) {
  cpu::advise_huge_pages(job.streams.out, fresh_bytes);
  cpu::run(job, {thread_count, parallel_for});
}

bool finds_tensor_scale(const Job& job) { return cpu::batched_rectangles(job).has_value(); }

bool is_capturing(Device) { return false; }

STABLE_TORCH_LIBRARY_IMPL(qk, CPU, library) { register_kernels(library); }

}  // namespace qk
