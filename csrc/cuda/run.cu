// Chooses a job's kernels and their geometry.

#include <numeric>

#include "cuda/lsq.h"
#include "cuda/map.cuh"
#include "cuda/observe.h"

namespace qk::cuda {
namespace {

enum class Sharing { kPatch, kRows, kColumns, kNone };

struct Geometry {
  Sharing sharing;
  int64_t pitch = kRowLength;
};

// Places the rows of a tile so that as much of a thread's patch as possible shares its parameters.
Geometry choose_geometry(const Job& job) {
  const Nest& nest = job.nest;
  const Loop &outer = nest.loops[0], &inner = nest.loops[nest.depth - 1];
  const int64_t run = std::gcd(inner.shared(), inner.extent);  // parameters change only at its multiples
  if ((nest.depth == 1 && inner.shared() == inner.extent) || run % (kRows * kRowLength) == 0) {
    return {Sharing::kPatch};
  }

  // Where the parameters repeat, rows a whole number of periods apart have the same ones.
  if (nest.depth > 1 && outer.shared() == outer.extent) {
    int64_t period = 1;
    for (int d = 1; d < nest.depth; ++d) period *= nest.loops[d].extent;
    const int64_t pitch = std::lcm(period, kRowLength);
    if (pitch * kRows <= job.size || run % kPack != 0) {
      return {run % kPack == 0 ? Sharing::kPatch : Sharing::kColumns, pitch};
    }
  }
  return {run % kPack == 0 ? Sharing::kRows : Sharing::kNone};
}

// The formulas that are worth a second kernel, for half_even.
template <class Formula>
inline constexpr bool kHot = std::is_same_v<Formula, FakeQuant<Integers<float>>> ||
                             std::is_same_v<Formula, Quant<Integers<float>, false>> ||
                             std::is_same_v<Formula, Requant<FloatRatio<float>, false>>;

template <class Forms, int kGroups>
auto tile_kernel(const Options& options) {
  if constexpr (kHot<typename Forms::Narrow>) {
    if (options.rounding == Rounding::kHalfEven) return map_tiles<Forms, kGroups, true>;
  }
  return map_tiles<Forms, kGroups, false>;
}

template <class Forms>
void run_map(const Job& job, Stream stream) {
  const Geometry geometry = choose_geometry(job);
  MapArguments arguments{job.options, job.streams, Parameters(job), job.gate};
  if (geometry.sharing != Sharing::kNone && aligned(job.streams)) {
    arguments.end = job.size / kRowLength * kRowLength;
    arguments.tiles_across = Divisor(geometry.pitch / kRowLength);
    arguments.by_column = geometry.sharing == Sharing::kColumns;
    const int64_t bands = ceil_div(arguments.end, kRows * geometry.pitch);
    const int64_t warps = std::min(bands * geometry.pitch, arguments.end) / kRowLength;
    const auto kernel = geometry.sharing == Sharing::kPatch ? tile_kernel<Forms, 1>(job.options)
                                                            : tile_kernel<Forms, kRows>(job.options);
    launch_warps(kernel, warps, stream, arguments);
  }
  arguments.begin = std::exchange(arguments.end, job.size);
  launch_warps(map_elements<Forms>, ceil_div(job.size - arguments.begin, kRowLength), stream, arguments);
}

void run_observe(const Job& job, void* workspace, Stream stream) {
  if (observes_rows(job)) return observe_rows(job, stream);
  const Parameter& enabled = job.observation.enabled;
  if (enabled.data || enabled.is_set()) observe_groups(job, workspace, stream);
  if (job.streams.out == nullptr) return;
  Job second = job;
  second.op = Op::kFakeQuant;
  second.read_observed_parameters();
  run(second, nullptr, stream);
}

}  // namespace

int64_t workspace_bytes(const Job& job) {
  if (job.size == 0) return 0;
  if (job.op == Op::kObserve) return observes_rows(job) ? 0 : observe_workspace_bytes(job);
  return job.op == Op::kLsq ? lsq_workspace_bytes(job) : 0;
}

void run(const Job& job, void* workspace, Stream stream) {
  if (job.size == 0) return;
  if (job.op == Op::kObserve) return run_observe(job, workspace, stream);
  visit_forms(job, [&](auto forms) {
    if constexpr (Summing<typename decltype(forms)::Narrow>) {
      run_lsq(job, workspace, stream);
    } else {
      run_map<decltype(forms)>(job, stream);
    }
  });
}

}  // namespace qk::cuda
