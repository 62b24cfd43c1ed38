#include "cpu/blocks.h"

#include <utility>

#include "core/block_job.h"
#include "cpu/isa.h"
#include "cpu/scan.h"

namespace qk::cpu {
namespace {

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

}  // namespace

void run_blocks(const Job& job, const Threads& threads) {
  if (job.options.bypass) return run_formula(job, threads);  // which then uses no range
  if (job.blocks.has_ranges) return round_in_ranges(job, threads);
  if (const int64_t run = fused_run(job)) {
    const int64_t unit = std::max<int64_t>(run, kMaskBits), each = unit / run;
    return threads.for_each(
        0, job.size / unit, ceil_div(kThreadElements, unit),
        [&](int64_t begin, int64_t end) { active_isa().round_runs(job, begin * each, end * each); });
  }
  scan(job, threads, [](const Job& band, Ranges& ranges, const Threads& own) {
    round_in_ranges(with_ranges(band, ranges.ends()), own);
  });
}

}  // namespace qk::cpu
