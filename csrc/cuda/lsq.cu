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

  __device__ void write(int64_t origin, const Totals& totals) const {
    int64_t offsets[kSums];
    parameters.locate<kSums>(origin * reduction.per_member, offsets);
    for (int p = 0; p < kSums; ++p) {
      if (sums[p]) sums[p][offsets[p]] = totals.of[p];
    }
  }
};

// A member is a 16-byte unit or, with kCount of 1, an element. kNearest says that the rounding is half_even,
// which takes a switch out of the loop.
template <class Stored, int kCount, bool kNearest>
__global__ void __launch_bounds__(kBlockThreads, sizeof(Stored) == 8 ? 1 : kLeastResidentBlocks)
    sum_chunks(const __grid_constant__ Pass a) {
  using Real = RealOf<Stored>;
  using Formula = Lsq<Integers<Real>>;
  using Member = Unit<Stored, kCount>;
  struct Loaded {
    Member x, grad;
  };
  const Streams& s = a.streams;
  Options options = behind_gate(a.options, a.gate);
  if (kNearest) options.rounding = Rounding::kHalfEven;

  const Chunks::Share share = a.chunks.share();
  const int64_t origin = a.reduction.origin(share.group);
  ScalarParams<Formula> p;
  const auto prepare = [&](int64_t position) {
    a.parameters.prepare<Forms<Formula>>(Formula(options), position * kCount, p);
  };
  prepare(origin);

  Totals totals{};
  const auto load = [&](auto position) {
    return Loaded{static_cast<const Member*>(s.x)[position], static_cast<const Member*>(s.second)[position]};
  };
  const auto add = [&](auto position, const Loaded& loaded) {
    if (!a.one_preparation) prepare(position);
    Real for_x[kCount], scale = 0, zero_point = 0;
    const auto apply = [&](const Options& known) {
      const Formula formula(known);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto d = formula(Real(loaded.x.at(i)), Real(loaded.grad.at(i)), p);
        for_x[i] = d.x;
        scale += d.scale;
        zero_point += d.zero_point;
      }
    };
    visit_switches<kNearest>(options, apply);
    totals.merge({scale, zero_point});
    if (s.out) static_cast<Member*>(s.out)[position] = Member::of(for_x);
  };
  if (share.active) a.reduction.for_each_member<2>(share.group, origin, share.first, share.step, load, add);
  totals = a.chunks.fold(totals);

  if (!share.leads) return;
  if (a.chunks.count() == 1) return a.write(origin, totals);
  a.partials[share.group * a.chunks.count() + share.chunk] = totals;
}

__global__ void __launch_bounds__(kBlockThreads) sum_groups(const __grid_constant__ Pass a) {
  a.chunks.merge(a.partials, a.reduction.groups, Totals{},
                 [&](int64_t group, const Totals& totals) { a.write(a.reduction.origin(group), totals); });
}

// Whether parameter `other` is constant over each of parameter `slot`'s groups.
bool constant_over(const Nest& nest, int other, int slot) {
  return std::all_of(nest.loops, nest.loops + nest.depth, [&](const Loop& loop) {
    return loop.stride[other] == 0 || (loop.stride[slot] != 0 && loop.block[slot] <= loop.block[other]);
  });
}

Pass plan_pass(const Job& job, int slot) {
  const DType dtype = job.streams.in_dtype;
  const Reduction reduction(job.nest, slot, aligned(job.streams) ? sizeof(uint4) / size_of(dtype) : 1);
  Pass pass{job.options, job.streams, Parameters(job), job.gate, reduction, Chunks(reduction, dtype)};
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

auto chunk_kernel(const Pass& pass) {
  return visit_floats(pass.streams.in_dtype, [&]<class Stored>(Stored) {
    if (pass.reduction.per_member == 1) return sum_chunks<Stored, 1, false>;
    constexpr int kCount = kPerUnit<Stored>;
    constexpr bool kHot = sizeof(Stored) < 8;
    return pass.options.rounding == Rounding::kHalfEven ? sum_chunks<Stored, kCount, kHot>
                                                        : sum_chunks<Stored, kCount, false>;
  });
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
    launch_warps(chunk_kernel(pass), pass.chunks.warps(), stream, pass);
    if (pass.chunks.count() == 1) return;
    launch_warps(sum_groups, pass.chunks.merging_warps(pass.reduction.groups), stream, pass);
  });
}

}  // namespace qk::cuda
