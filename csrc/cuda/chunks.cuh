// How a Reduction's members are shared out among threads, so that no atomics are needed.
//
// A team takes one chunk of one group. With one chunk to a group, the team has the group's result. Otherwise
// it leaves a partial one in the workspace, and a second kernel merges those.
#pragma once

#include <algorithm>

#include "cuda/reduction.cuh"
#include "cuda/teams.cuh"

namespace qk::cuda {

class Chunks {
 public:
  Chunks(const Reduction& r, DType dtype) : groups_(r.groups) {
    // Whichever are neighbours in memory go to neighbouring threads.
    const auto up_to = [](int64_t most, int64_t count) -> int64_t {
      return std::bit_ceil<uint64_t>(std::min(count, most));
    };
    const int member_bytes = r.per_member * size_of(dtype);
    const int64_t abreast = r.members_are_neighbours ? 1 : up_to(kWarp, r.groups);
    const int64_t least = r.members_are_neighbours ? up_to(kSectorBytes / member_bytes, r.members) : 1;
    const int64_t shares = r.members / kLeastTurns;
    const int64_t lanes = std::bit_floor<uint64_t>(std::clamp(shares, least, kBlockThreads / abreast));
    count_ = std::max<int64_t>(1, std::min(kEnoughThreads / r.groups, shares) / lanes);
    teams_ = Teams(lanes, abreast);
    mergers_ = Teams(std::bit_floor<uint64_t>(std::min<int64_t>(count_, kBlockThreads)));
  }

  // For each group.
  __host__ __device__ int64_t count() const { return count_; }

  // The first kernel.

  int64_t warps() const { return teams_.warps(groups_.value() * count_); }

  // A thread's members are `first`, and every `step`th after it. Spare threads are not `active`.
  struct Share {
    int64_t group;
    ShortIndex chunk, first, step;
    bool active, leads;
  };
  __device__ Share share() const {
    int64_t chunk = teams_.index();
    const int64_t group = groups_.take_digit(chunk);
    const ShortIndex lanes = teams_.lanes(), first = ShortIndex(chunk) * lanes + teams_.lane();
    const bool active = chunk < count_;
    return {group,  ShortIndex(chunk),           first, ShortIndex(count_) * lanes,
            active, active && teams_.lane() == 0};
  }

  template <class T>
  __device__ __forceinline__ T fold(const T& value) const {
    return teams_.fold(value);
  }

  // The second. `partials` has a row of count() for each result.

  int64_t merging_warps(int64_t results) const { return mergers_.warps(results); }

  // Calls finish(result's index, total) in one thread for each.
  template <class T, class Finish>
  __device__ __forceinline__ void merge(const T* partials, int64_t results, T total, Finish finish) const {
    const int64_t row = mergers_.index();
    for (int64_t chunk = mergers_.lane(); row < results && chunk < count_; chunk += mergers_.lanes()) {
      total.merge(partials[row * count_ + chunk]);
    }
    total = mergers_.fold(total);
    if (row < results && mergers_.lane() == 0) finish(row, total);
  }

 private:
  static constexpr int64_t kEnoughThreads = 1 << 17;  // to fill the largest GPU
  static constexpr int64_t kLeastTurns = 8;           // a thread's share is not split below this many members

  Divisor groups_;
  int64_t count_;
  Teams teams_, mergers_;
};

}  // namespace qk::cuda
