#include "cpu/run.h"

#include <algorithm>

#include "cpu/blocks.h"
#include "cpu/isa.h"
#include "cpu/observe.h"
#include "cpu/pack.h"
#include "cpu/partials.h"

namespace qk::cpu {
namespace {

void run_in_parallel(const Work& work, int64_t begin, int64_t end, const Threads& threads) {
  threads.for_each(begin, end, work.schedule.grain(),
                   [&](int64_t first, int64_t last) { active_isa().run_items(work, first, last); });
}

void run_fold_gradients(const Job& job, const Threads& threads) {
  threads.for_each(0, job.rows.count, ceil_div(kThreadElements, job.rows.length),
                   [&](int64_t first, int64_t last) { active_isa().fold_gradients(job, first, last); });
}

}  // namespace

void run(const Job& job, const Threads& threads) {
  if (job.size == 0) return;
  if (job.op == Op::kObserve) return observe(job, threads);
  if (job.op == Op::kFoldGradients) return run_fold_gradients(job, threads);
  if (scans_blocks(job.op)) return run_blocks(job, threads);
  if (job.op == Op::kPack || job.op == Op::kUnpack) return run_packing(job, threads);
  run_formula(job, threads);
}

void run_formula(const Job& job, const Threads& threads) {
  const Cells cells(job);
  const Schedule schedule(job, cells);
  if (job.op != Op::kLsq) {
    return run_in_parallel({job, cells, schedule, nullptr}, 0, schedule.items(), threads);
  }

  const IeeeScope ieee;
  Partials partials(job, cells, schedule, threads.count());
  for (int64_t first = 0; first < schedule.items(); first += partials.wave()) {
    run_in_parallel({job, cells, schedule, &partials}, first,
                    std::min(first + partials.wave(), schedule.items()), threads);
    partials.add_wave();
  }
}

}  // namespace qk::cpu
