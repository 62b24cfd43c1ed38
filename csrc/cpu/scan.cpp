#include "cpu/scan.h"

#include <algorithm>
#include <mutex>
#include <numeric>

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
      if (job_.op == Op::kObserve) part.observation.state = job_.observation.state.from(groups_before(first));
      part.blocks = {job_.blocks.from(groups_before(first))};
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

}  // namespace

void scan(const Job& job, const Threads& threads,
          const std::function<void(const Job&, Ranges&, const Threads&)>& then) {
  const Slices slices(job);
  if (slices.are_bands()) {
    return threads.for_each(0, slices.count(), slices.grain(), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        Job band = slices.job(index, index + 1);
        // A scan would only wait for memory, so the next band is fetched while this one is rounded.
        if (band.size <= 2 * kBandElements) band.streams.scanned = static_cast<int32_t>(band.size);
        Ranges ranges(band.observation.groups);
        ranges.include(band, 0);
        then(band, ranges, kOneThread);
      }
    });
  }

  Ranges ranges(job.observation.groups);
  std::mutex merging;
  threads.for_each(0, slices.count(), slices.grain(), [&](int64_t begin, int64_t end) {
    if (end - begin == slices.count()) return ranges.include(job, 0);
    Ranges own(job.observation.groups);
    own.include(slices.job(begin, end), slices.first_group(begin));
    const std::lock_guard lock(merging);
    ranges.merge(own);
  });
  const IeeeScope ieee;
  then(job, ranges, threads);
}

}  // namespace qk::cpu
