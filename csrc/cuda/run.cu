// Chooses a job's kernels and their geometry.

#include "core/block_job.h"
#include "cuda/blocks.h"
#include "cuda/fold.h"
#include "cuda/lsq.h"
#include "cuda/map.cuh"
#include "cuda/observe.h"
#include "cuda/pack.h"

namespace qk::cuda {
namespace {

// The formulas that are worth a second kernel, for half_even.
template <class Formula>
inline constexpr bool kHot = std::is_same_v<Formula, FakeQuant<Integers<float>>> || Encoding<Formula> ||
                             std::is_same_v<Formula, Quant<Integers<float>, false>> ||
                             std::is_same_v<Formula, Requant<FloatRatio<float>, false>>;

// Returns visit(facts), with as much known as Formula has kernels for.
template <class Formula, class Visitor>
auto visit_facts(const Job& job, Visitor visit) {
  const auto with_dtype = [&]<DType kDType>() {
    if (kHot<Formula> && job.options.rounding == Rounding::kHalfEven)
      return visit(Known<kHot<Formula>, kDType>{});
    return visit(Known<false, kDType>{});
  };
  if constexpr (std::is_same_v<Formula, FakeQuant<Integers<float>>>) {
    if (job.streams.in_dtype == DType::kBFloat16) return with_dtype.template operator()<DType::kBFloat16>();
    if (job.streams.in_dtype == DType::kFloat16) return with_dtype.template operator()<DType::kFloat16>();
    return with_dtype.template operator()<DType::kFloat32>();
  } else {
    return with_dtype.template operator()<DType::kNone>();
  }
}

// Maps the whole rows of 128 elements, if a tiled kernel suits the job. Returns how many elements that was.
template <class Forms>
int64_t map_tiles(const Job& job, MapArguments arguments, Stream stream) {
  if (!aligned(job.streams)) return 0;
  arguments.end = job.size / kRowLength * kRowLength;
  const Slabs slabs(job);
  const Spans spans(job, kTableBytes / std::max(sizeof(Entry<typename Forms::Narrow>),
                                                sizeof(Entry<typename Forms::Wide>)));
  // Below 16 rows, preparing a slab's columns costs more than looking each element's parameters up.
  if (slabs.rows() >= (spans.fit() ? 16 : 2)) {
    const auto kernel =
        visit_facts<typename Forms::Narrow>(job, []<class Facts>(Facts) { return map_slabs<Forms, Facts>; });
    launch_warps(kernel, slabs.warps(), stream, {arguments, slabs});
  } else if (spans.fit()) {
    const auto kernel = visit_facts<typename Forms::Narrow>(job, [&]<class Facts>(Facts) {
      // The ragged kernel can serve any cells, so only hot formulas have the other.
      return spans.ragged ? map_spans<Forms, Facts, true> : map_spans<Forms, Facts, !Facts::kNearest>;
    });
    launch_warps(kernel, spans.warps(arguments.end), stream, {arguments, spans});
  } else {
    return 0;
  }
  return arguments.end;
}

template <class Forms>
void run_map(const Job& job, Stream stream) {
  MapArguments arguments{job.options, TiledStreams(job.streams), Parameters(job), job.gate};
  arguments.begin = map_tiles<Forms>(job, arguments, stream);
  arguments.end = job.size;
  launch_warps(map_elements<Forms>, ceil_div(job.size - arguments.begin, kRowLength), stream, arguments);
}

void run_formula(const Job& job, void* workspace, Stream stream) {
  visit_forms(job, [&](auto forms) {
    if constexpr (Summing<typename decltype(forms)::Narrow>) {
      run_lsq(job, workspace, stream);
    } else {
      run_map<decltype(forms)>(job, stream);
    }
  });
}

// The workspace holds the ranges, and then any partial ones.
void run_blocks(Job job, void* workspace, Stream stream) {
  if (rounds_at_once(job)) return round_at_once(job, workspace, stream);
  if (!job.blocks.has_ranges) {
    float *const min = static_cast<float*>(workspace), *const max = min + job.observation.groups;
    find_ranges(job, {min, max}, max + job.observation.groups, stream);
    job = with_ranges(job, {min, max});
  }
  finish_blocks(job, stream);
  run_formula(job, nullptr, stream);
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
  if (scans_blocks(job.op) && !job.blocks.has_ranges) {
    if (rounds_at_once(job)) return round_workspace_bytes(job);
    return job.observation.groups * sizeof(Range<float>) + observe_workspace_bytes(job);
  }
  return job.op == Op::kLsq ? lsq_workspace_bytes(job) : 0;
}

void run(const Job& job, void* workspace, Stream stream) {
  if (job.size == 0) return;
  if (job.op == Op::kObserve) return run_observe(job, workspace, stream);
  if (job.op == Op::kFoldGradients) return run_fold_gradients(job, stream);
  if (scans_blocks(job.op)) return run_blocks(job, workspace, stream);
  if (job.op == Op::kPack || job.op == Op::kUnpack) return run_packing(job, stream);
  run_formula(job, workspace, stream);
}

}  // namespace qk::cuda
