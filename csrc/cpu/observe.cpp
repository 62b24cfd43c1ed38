// Where groups follow one another in memory (channels of a weight, tokens, blocks), the tensor is cut into
// bands of whole groups, and each band is observed and then quantized while it is still in the cache.
// Otherwise the tensor is one band, and is read twice.

#include "cpu/observe.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "cpu/isa.h"
#include "cpu/ranges.h"
#include "cpu/walk.h"

namespace qk::cpu {
namespace {

constexpr int64_t kBandElements = 1 << 15;  // with its output, half of a small L2

// A tensor cut across its outermost loop, where no block and no word of the mask is split.
class Slices {
 public:
  explicit Slices(const Job& job) : job_(job), outer_(job.nest.loops[0]), pitch_(job.size / outer_.extent) {
    const int64_t unit = std::lcm(outer_.block[0], kMaskBits / std::gcd(pitch_, kMaskBits));
    rows_ = unit * std::max<int64_t>(1, kBandElements / (unit * pitch_));
  }

  int64_t count() const { return ceil_div(outer_.extent, rows_); }
  int64_t grain() const { return ceil_div(kThreadElements, rows_ * pitch_); }

  // Whether each slice's groups are its own, and lie together in the state.
  bool are_bands() const { return groups_before(outer_.extent) == job_.observation.groups; }

  // Slices [begin, end), as a job. Unless they are bands, it keeps the whole state.
  Job job(int64_t begin, int64_t end) const {
    const int64_t first = begin * rows_, rows = std::min(end * rows_, outer_.extent) - first;
    Job part = job_;
    part.size = rows * pitch_;
    part.nest.loops[0].extent = rows;
    part.streams = advance(job_.streams, first * pitch_);
    if (are_bands()) {
      part.observation.state = job_.observation.state.from(groups_before(first));
      part.observation.groups = groups_before(rows);
    }
    return part;
  }

  // Where the groups of the slices from `begin` on start, in a state that is not cut up.
  int64_t first_group(int64_t begin) const { return groups_before(begin * rows_); }

 private:
  int64_t groups_before(int64_t row) const { return ceil_div(row, outer_.block[0]) * outer_.stride[0]; }

  const Job& job_;
  const Loop& outer_;
  int64_t pitch_, rows_;
};

void fake_quantize(Job job, const Threads& threads) {
  if (job.streams.out == nullptr) return;
  job.op = Op::kFakeQuant;
  job.read_observed_parameters();
  run(job, threads);
}

void update(const Job& job, const Ranges& batch) {
  active_isa().ranges->update(job, job.observation.state, batch.ends(), job.observation.groups);
}

void observe_whole(const Job& job, const Slices& slices, const Threads& threads) {
  Ranges batch(job.observation.groups);
  std::mutex merging;
  threads.for_each(0, slices.count(), slices.grain(), [&](int64_t begin, int64_t end) {
    if (end - begin == slices.count()) return batch.include(job, 0);
    Ranges own(job.observation.groups);
    own.include(slices.job(begin, end), slices.first_group(begin));
    const std::lock_guard lock(merging);
    batch.merge(own);
  });
  const IeeeScope ieee;
  update(job, batch);
}

void observe_band(const Job& band) {
  Ranges batch(band.observation.groups);
  batch.include(band, 0);
  update(band, batch);
  fake_quantize(band, kOneThread);
}

}  // namespace

void observe(const Job& job, const Threads& threads) {
  if (job.observation.enabled.is_set()) {
    const Slices slices(job);
    if (slices.are_bands()) {
      return threads.for_each(0, slices.count(), slices.grain(), [&](int64_t begin, int64_t end) {
        for (int64_t band = begin; band < end; ++band) observe_band(slices.job(band, band + 1));
      });
    }
    observe_whole(job, slices, threads);
  }
  fake_quantize(job, threads);
}

}  // namespace qk::cpu
