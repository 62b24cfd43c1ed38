// Observes groups of any shape: a whole tensor, channels on any axis, or tiles. Or it only finds their
// ranges, with the values that are not finite, for a block format.

#include "cuda/chunks.cuh"
#include "cuda/observe.h"
#include "cuda/observer.cuh"
#include "cuda/parameters.cuh"

namespace qk::cuda {
namespace {

// A member of the reduction is a 16-byte unit where it can be. If neighbouring elements are in different
// groups, as in channels_last data, one "group" of the reduction is then a bundle of the observer's.
struct Groups {
  Options options;
  const void* x;
  Observation observation;
  Parameters parameters;
  Reduction reduction;
  Chunks chunks;
  int bundle_shift;        // a bundle has 2^bundle_shift groups
  Range<float>* partials;  // [group][chunk]
  Range<float*> ranges;    // null for an observer

  __device__ bool is_off() const { return !ranges.min && !observation.enabled.is_set(); }

  __device__ __forceinline__ void update(int64_t group, Range<float> batch) const {
    const int64_t bundle = group >> bundle_shift;
    int64_t offset;
    parameters.locate<1>(reduction.origin(bundle) * reduction.per_member + group - (bundle << bundle_shift),
                         &offset);
    if (ranges.min) {
      ranges.min[offset] = batch.min;
      ranges.max[offset] = batch.max;
      return;
    }
    const ObserverState state = observation.state.from(offset);
    if (state.gain) batch = batch.times(*state.gain);
    store_state(state,
                observation.observer(options, observation.eps.value<float>(), load_state(state), batch));
  }
};

template <class Stored, int kCount, bool kFiniteOnly>
__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks + 1)
    range_chunks(const __grid_constant__ Groups a) {
  if (a.is_off()) return;
  const Chunks::Share share = a.chunks.share();

  Range<float> ranges[kCount];  // by place in the unit
  for (Range<float>& range : ranges) range = Range<float>::empty();
  if (share.active) {
    // Single elements are a quarter of a unit or less, so more of them must be in flight.
    a.reduction.for_each_member<kCount == 1 ? 2 * kHeld : kHeld>(
        share.group, a.reduction.origin(share.group), share.first, share.step,
        [&](auto position) { return static_cast<const Unit<Stored, kCount>*>(a.x)[position]; },
        [&](auto, const Unit<Stored, kCount>& unit) {
          for (int i = 0; i < kCount; ++i) {
            kFiniteOnly ? ranges[i].include(float(unit.at(i))) : ranges[i].include_any(float(unit.at(i)));
          }
        });
  }

  for (int i = 1; a.bundle_shift == 0 && i < kCount; ++i) ranges[0].merge(ranges[i]);
#pragma unroll 1
  for (int i = 0; i < 1 << a.bundle_shift; ++i) {
    const Range<float> range = a.chunks.fold(ranges[0]);
    for (int k = 1; k < kCount; ++k) ranges[k - 1] = ranges[k];  // registers cannot be indexed by i
    if (!share.leads) continue;
    const int64_t group = (share.group << a.bundle_shift) + i;
    if (a.chunks.count() == 1) {
      a.update(group, range);
    } else {
      a.partials[group * a.chunks.count() + share.chunk] = range;
    }
  }
}

__global__ void __launch_bounds__(kBlockThreads) range_groups(const __grid_constant__ Groups a) {
  if (a.is_off()) return;
  a.chunks.merge(a.partials, a.observation.groups, Range<float>::empty(),
                 [&](int64_t group, Range<float> batch) { a.update(group, batch); });
}

Groups plan_groups(const Job& job) {
  const int per_unit = aligned(job.streams.x) ? sizeof(uint4) / size_of(job.streams.in_dtype) : 1;
  Nest bundled = job.nest;
  Loop& inner = bundled.loops[bundled.depth - 1];
  const int bundle = inner.shared() == 1 && inner.extent % per_unit == 0 ? per_unit : 1;
  for (int64_t& block : inner.block) block *= bundle;
  const Reduction reduction(bundled, 0, per_unit);
  return {job.options,
          job.streams.x,
          job.observation,
          Parameters(job),
          reduction,
          Chunks(reduction, job.streams.in_dtype),
          std::countr_zero<unsigned>(bundle)};
}

template <bool kFiniteOnly>
void reduce(const Job& job, Range<float*> ranges, void* workspace, Stream stream) {
  Groups groups = plan_groups(job);
  groups.partials = static_cast<Range<float>*>(workspace);
  groups.ranges = ranges;
  const auto kernel = visit_floats(job.streams.in_dtype, [&]<class Stored>(Stored) {
    constexpr bool kAsObserver = kFiniteOnly || sizeof(Stored) == 8;  // no format takes float64
    return groups.reduction.per_member > 1 ? range_chunks<Stored, kPerUnit<Stored>, kAsObserver>
                                           : range_chunks<Stored, 1, kAsObserver>;
  });
  launch_warps(kernel, groups.chunks.warps(), stream, groups);
  if (groups.chunks.count() == 1) return;
  launch_warps(range_groups, groups.chunks.merging_warps(job.observation.groups), stream, groups);
}

}  // namespace

int64_t observe_workspace_bytes(const Job& job) {
  const int64_t chunks = plan_groups(job).chunks.count();
  return chunks > 1 ? job.observation.groups * chunks * sizeof(Range<float>) : 0;
}

void observe_groups(const Job& job, void* workspace, Stream stream) {
  reduce<true>(job, {}, workspace, stream);
}

void find_ranges(const Job& job, Range<float*> ranges, void* workspace, Stream stream) {
  reduce<false>(job, ranges, workspace, stream);
}

}  // namespace qk::cuda
