#include "cpu/blocks.h"

#include <memory>
#include <mutex>
#include <utility>

#include "cpu/isa.h"
#include "cpu/scan.h"
#include "cpu/tile.h"

namespace qk::cpu {
namespace {

constexpr int64_t kLargestBlock = 1 << 15;  // for one thread to take

struct Radix {
  int64_t value;

  int64_t take_digit(int64_t& n) const { return std::exchange(n, n / value) % value; }
};

void round_in_ranges(const Job& job, const Threads& threads) {
  const int64_t blocks = needs_finishing(job) ? job.observation.groups : 0;
  const Origins<Radix> origins(job.nest);
  threads.for_each(0, blocks, kThreadElements / 64, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) finish_block(job, origins, block);
  });
  if (job.op != Op::kTensorScale) run_formula(job, threads);
}

void round_in_batches(Job job, const Rectangles& blocks, const Threads& threads) {
  const BatchKernels& kernels = *active_isa().batches;
  const int64_t strip = blocks.strip(), each = blocks.abreast();
  const auto in_parallel = [&](auto body) {
    threads.for_each(0, job.size / strip, ceil_div(kThreadElements, strip),
                     [&](int64_t begin, int64_t end) { body(begin * each, end * each); });
  };

  // The pass that finds a tensor scale keeps each block's magnitude, so that no block is scanned twice.
  std::unique_ptr<float[]> amax;
  if (job.blocks.lacks_tensor_scale) {
    amax.reset(new float[job.observation.groups + kStep]);
    std::fill_n(&amax[job.observation.groups], kStep, 1.0f);
    auto whole = Range<float>::empty();
    std::mutex merging;
    in_parallel([&](int64_t begin, int64_t end) {
      const float most = kernels.measure(job, blocks, begin, end, amax.get());
      const std::lock_guard lock(merging);
      whole.include_any(most);
    });
    const IeeeScope ieee;
    job.params[2] = {.constant = Blocks(job.options).tensor_scale(whole)};
  }
  in_parallel([&](int64_t begin, int64_t end) { kernels.round(job, blocks, begin, end, amax.get()); });
}

}  // namespace

std::optional<Rectangles> batched_rectangles(const Job& job) {
  const auto blocks = rectangles_of(job);
  return blocks && blocks->height * blocks->width <= kLargestBlock ? blocks : std::nullopt;
}

void run_blocks(const Job& job, const Threads& threads) {
  if (job.options.bypass) return run_formula(job, threads);  // which then uses no range
  if (job.blocks.has_ranges) return round_in_ranges(job, threads);
  if (const auto blocks = batched_rectangles(job)) return round_in_batches(job, *blocks, threads);
  scan(job, threads, [](const Job& band, Ranges& ranges, const Threads& own) {
    round_in_ranges(with_ranges(band, ranges.ends()), own);
  });
}

}  // namespace qk::cpu
