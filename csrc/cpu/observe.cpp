#include "cpu/observe.h"

#include "cpu/isa.h"
#include "cpu/scan.h"

namespace qk::cpu {

void observe(const Job& job, const Threads& threads) {
  const auto fake_quantize = [](Job part, const Threads& own) {
    if (part.streams.out == nullptr) return;
    part.op = Op::kFakeQuant;
    part.read_observed_parameters();
    run(part, own);
  };
  if (!job.observation.enabled.is_set()) return fake_quantize(job, threads);
  scan(job, threads, [&](const Job& part, Ranges& batch, const Threads& own) {
    active_isa().ranges->update(part, part.observation.state, batch.ends(), part.observation.groups);
    fake_quantize(part, own);
  });
}

}  // namespace qk::cpu
