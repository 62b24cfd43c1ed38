// LSQ's gradients. Each sum is formed by a fixed tree of threads, with no atomics, so it is repeatable.

#include "cuda/lsq.h"

#include "cuda/chunks.cuh"
#include "cuda/parameters.cuh"
#include "cuda/switches.cuh"

namespace qk::cuda {
namespace {

constexpr int kSums = 2;

struct Totals {
  double of[kSums];  // the scale, and the zero point

  __device__ void merge(const Totals& other) {
    for (int p = 0; p < kSums; ++p) of[p] += other.of[p];
  }
};

struct Pass {
  Options options;
  Streams streams;
  Parameters parameters;
  Parameter gate;
  Reduction reduction;
  Chunks chunks;
  bool one_preparation;  // a group shares the other parameter too
  double* sums[kSums];   // null for one that another pass forms
  Totals* partials;      // [group][chunk]

  __device__ void write(int64_t group, const Totals& totals) const {
    int64_t offsets[kSums];
    parameters.locate<kSums>(reduction.element(group, 0), offsets);
    for (int p = 0; p < kSums; ++p) {
      if (sums[p]) sums[p][offsets[p]] = totals.of[p];
    }
  }
};

// A member is a Pack or, with kCount of 1, an element.
template <class Real, int kCount>
__device__ __forceinline__ void add_member(const Streams& s, int64_t index,
                                           const Lsq<Integers<Real>>& formula,
                                           const ScalarParams<Lsq<Integers<Real>>>& p, Totals& totals) {
  visit_stored<Real>(s.in_dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Member = Pack<Stored, kCount>;
    const Member x = *reinterpret_cast<const Member*>(static_cast<const Stored*>(s.x) + index);
    Member grad = *reinterpret_cast<const Member*>(static_cast<const Stored*>(s.second) + index);
    Real scale = 0, zero_point = 0;
    for (int i = 0; i < kCount; ++i) {
      const auto d = formula(Real(decode(x.element[i])), Real(decode(grad.element[i])), p);
      grad.element[i] = encode<Stored>(d.x);
      scale += d.scale;
      zero_point += d.zero_point;
    }
    totals.merge({scale, zero_point});
    if (s.out) *reinterpret_cast<Member*>(static_cast<Stored*>(s.out) + index) = grad;
  });
}

// A thread has only two loads in flight, so there must be many. Left to choose, the compiler spills for more.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750
constexpr int kResidentBlocks = 4;  // all that fit on Turing
#else
constexpr int kResidentBlocks = 5;
#endif

template <class Real, int kCount>
__global__ void __launch_bounds__(kBlockThreads, sizeof(Real) == 4 ? kResidentBlocks : 1)
    sum_chunks(const __grid_constant__ Pass a) {
  const Chunks::Share share = a.chunks.share();
  const Lsq<Integers<Real>> formula(behind_gate(a.options, a.gate));
  ScalarParams<Lsq<Integers<Real>>> p;
  const auto prepare = [&](int64_t index) {
    a.parameters.prepare<Forms<Lsq<Integers<Real>>>>(
        a.options, index, [&](const auto&, const auto& prepared) { p = prepared; });
  };
  if (a.one_preparation) prepare(a.reduction.element(share.group, 0));

  Totals totals{};
  for (int64_t member = share.first; share.active && member < a.reduction.members; member += share.step) {
    const int64_t index = a.reduction.element(share.group, member);
    if (index < 0) continue;
    if (!a.one_preparation) prepare(index);
    add_member<Real, kCount>(a.streams, index, formula, p, totals);
  }
  totals = a.chunks.fold(totals);

  if (!share.leads) return;
  if (a.chunks.count() == 1) return a.write(share.group, totals);
  a.partials[share.group * a.chunks.count() + share.chunk] = totals;
}

__global__ void __launch_bounds__(kBlockThreads) sum_groups(const __grid_constant__ Pass a) {
  a.chunks.merge(a.partials, a.reduction.groups, Totals{},
                 [&](int64_t group, const Totals& totals) { a.write(group, totals); });
}

// Whether parameter `other` is constant over each of parameter `slot`'s groups.
bool constant_over(const Nest& nest, int other, int slot) {
  return std::all_of(nest.loops, nest.loops + nest.depth, [&](const Loop& loop) {
    return loop.stride[other] == 0 || (loop.stride[slot] != 0 && loop.block[slot] <= loop.block[other]);
  });
}

Pass plan_pass(const Job& job, int slot) {
  const Reduction reduction(job.nest, slot, aligned(job.streams) ? kPack : 1);
  Pass pass{job.options, job.streams, Parameters(job), job.gate, reduction, Chunks(reduction)};
  pass.one_preparation = constant_over(job.nest, 1 - slot, slot);
  pass.sums[slot] = job.sums[slot];
  return pass;
}

// One pass if the scale and zero point have the same groups. Otherwise the zero point's goes first, and
// writes nothing else: x's gradient may be about to replace the incoming one.
template <class Visitor>
void for_each_pass(const Job& job, Visitor visit) {
  Pass last = plan_pass(job, 0);
  if (constant_over(job.nest, 0, 1) && constant_over(job.nest, 1, 0)) {
    last.sums[1] = job.sums[1];
  } else if (job.sums[1]) {
    Pass first = plan_pass(job, 1);
    first.streams.out = nullptr;
    visit(first);
  }
  visit(last);
}

template <class Real>
auto chunk_kernel(const Pass& pass) {
  return pass.reduction.packed ? sum_chunks<Real, kPack> : sum_chunks<Real, 1>;
}

}  // namespace

int64_t lsq_workspace_bytes(const Job& job) {
  int64_t partials = 0;
  for_each_pass(job, [&](const Pass& pass) {
    if (pass.chunks.count() > 1) partials = std::max(partials, pass.reduction.groups * pass.chunks.count());
  });
  return partials * sizeof(Totals);
}

void run_lsq(const Job& job, void* workspace, Stream stream) {
  for_each_pass(job, [&](Pass pass) {
    pass.partials = static_cast<Totals*>(workspace);
    launch_warps(
        job.streams.in_dtype == DType::kFloat64 ? chunk_kernel<double>(pass) : chunk_kernel<float>(pass),
        pass.chunks.warps(), stream, pass);
    if (pass.chunks.count() == 1) return;
    launch_warps(sum_groups, pass.chunks.merging_warps(pass.reduction.groups), stream, pass);
  });
}

}  // namespace qk::cuda
