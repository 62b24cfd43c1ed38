// Observes and fake-quantizes rows (channels of a weight, tokens, blocks) while reading them from memory
// once.
//
// A team takes a row, and holds up to 16 KB of it in registers. A longer row takes several turns, and all but
// one of those are read again, from the cache.

#include <algorithm>

#include "core/formula.h"
#include "cuda/observe.h"
#include "cuda/observer.cuh"
#include "cuda/switches.cuh"
#include "cuda/teams.cuh"

namespace qk::cuda {
namespace {

constexpr int kMostTurns = 4;  // so that the rows in progress fit in the L2 cache
constexpr int kByteBits = 8;   // the mask is written in bytes, since rows may share a word

struct Rows {
  Options options;
  Streams streams;
  Parameter gate;
  Observation observation;
  Teams teams;
  int units, turns;  // of a row
};

// A thread's part of a row. In each turn it holds kHeld units, a team apart.
template <class Stored>
class Fragment {
 public:
  // Each has a byte for each unit.
  struct Flags {
    uint32_t inside = 0, has_code = 0;
  };

  __device__ Fragment(const Rows& a, int64_t row)
      : streams_(a.streams),
        first_(row * a.units),
        units_(row < a.observation.groups ? a.units : 0),
        lane_(a.teams.lane()),
        lanes_(a.teams.lanes()) {}

  __device__ __forceinline__ void load(int turn) {
    turn_ = turn;
    for (int k = 0; k < kHeld; ++k) {
      if (has(k)) held_[k] = static_cast<const Unit<Stored>*>(streams_.x)[unit(k)];
    }
  }

  __device__ __forceinline__ void include_in(Range<float>& range) const {
    for (int k = 0; k < kHeld; ++k) {
      for (int i = 0; has(k) && i < kCount; ++i) range.include(float(held_[k].at(i)));
    }
  }

  template <class Formula>
  __device__ __forceinline__ Flags fake_quantize(const Formula& formula,
                                                 const ScalarParams<Formula>& p) const {
    Flags flags;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (!has(k)) continue;
      const Unit<Stored> x = packed(held_[k]);
      RealOf<Stored> y[kCount];
      [[maybe_unused]] int32_t codes[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto result = formula(x.at(i), p);
        y[i] = result.value;
        flags.inside |= uint32_t{result.inside} << (k * kByteBits + i);
        if constexpr (Encoding<Formula>) {
          codes[i] = result.code;
          flags.has_code |= uint32_t{result.has_code} << (k * kByteBits + i);
        }
      }
      static_cast<Unit<Stored>*>(streams_.out)[unit(k)] = Unit<Stored>::of(y);
      if constexpr (Encoding<Formula>) {
        using Codes = Unit<uint8_t, kCount>;
        reinterpret_cast<Codes*>(streams_.codes)[unit(k)] = Codes::of(codes);
      }
    }
    return flags;
  }

  __device__ __forceinline__ void store_mask(uint32_t* mask, uint32_t flags) const {
    constexpr int kPerByte = kByteBits / kCount;
    flags <<= lane_ % kPerByte * kCount;
    for (int distance = 1; distance < kPerByte; distance *= 2) {
      flags |= __shfl_xor_sync(kAllLanes, flags, distance);
    }
    uint8_t* bytes = reinterpret_cast<uint8_t*>(mask);
    for (int k = 0; k < kHeld; ++k) {
      if (has(k) && lane_ % kPerByte == 0) bytes[unit(k) / kPerByte] = uint8_t(flags >> k * kByteBits);
    }
  }

 private:
  static constexpr int kCount = kPerUnit<Stored>;

  // The same unit, but one that the compiler cannot have unpacked while it found the range. That would take
  // twice the registers.
  static __device__ __forceinline__ Unit<Stored> packed(Unit<Stored> unit) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Stored) == 2) {
      for (uint32_t& word : unit.words) asm volatile("" : "+r"(word));
    }
#endif
    return unit;
  }

  __device__ unsigned position(int k) const { return (turn_ * kHeld + k) * lanes_ + lane_; }
  __device__ bool has(int k) const { return position(k) < units_; }
  __device__ uint64_t unit(int k) const { return first_ + position(k); }

  const Streams& streams_;
  uint64_t first_;
  unsigned units_, lane_, lanes_, turn_ = 0;
  Unit<Stored> held_[kHeld] = {};
};

// kNearest says that the rounding is half_even, which takes a switch out of the loop.
template <class Stored, bool kNearest, template <class> class Form>
__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks)
    fused_rows(const __grid_constant__ Rows a) {
  using Formula = Form<Integers<RealOf<Stored>>>;
  const Observation& o = a.observation;
  const bool observing = o.enabled.is_set();
  if (!observing && !a.streams.out) return;

  const int64_t row = a.teams.index();
  Fragment<Stored> fragment(a, row);
  fragment.load(observing ? a.turns - 1 : 0);
  // Every lane works out the new state, which is quicker than being told it.
  GroupState state = row < o.groups ? load_state(o.state.from(row)) : GroupState{.scale = 1};
  const float gain = Folding<Formula> && row < o.groups ? o.state.gain[row] : 1;
  const float eps = o.eps.value<float>();
  Options options = behind_gate(a.options, a.gate);
  if (kNearest) options.rounding = Rounding::kHalfEven;

  if (observing) {
    auto batch = Range<float>::empty();
    for (int turn = a.turns - 1; fragment.include_in(batch), turn > 0;) fragment.load(--turn);
    batch = a.teams.fold(batch);
    state = o.observer(options, eps, state, Folding<Formula> ? batch.times(gain) : batch);
    if (row < o.groups && a.teams.lane() == 0) store_state(o.state.from(row), state);
  }

  for (int turn = 0; a.streams.out && turn < a.turns; ++turn) {
    if (turn > 0) fragment.load(turn);
    typename Fragment<Stored>::Flags flags;
    visit_switches<kNearest && !Folding<Formula>>(options, [&](const Options& known) {
      const Formula formula(known);
      if constexpr (Folding<Formula>) {
        flags = fragment.fake_quantize(formula, formula.prepare(state.scale, state.zero_point, gain));
      } else {
        flags = fragment.fake_quantize(formula, formula.prepare(state.scale, state.zero_point));
      }
    });
    if (a.streams.mask) fragment.store_mask(a.streams.mask, flags.inside);
    if constexpr (Encoding<Formula>) fragment.store_mask(a.streams.has_code, flags.has_code);
  }
}

int64_t row_length(const Job& job) { return job.nest.loops[job.nest.depth - 1].extent; }
int64_t row_units(const Job& job) { return row_length(job) * size_of(job.streams.in_dtype) / sizeof(uint4); }

// Null for the rare calls that would not repay a kernel's build time.
auto kernel_for(const Job& job) {
  const bool nearest = job.options.rounding == Rounding::kHalfEven;
  return visit_floats(job.streams.in_dtype, [&]<class Stored>(Stored) -> void (*)(Rows) {
    if constexpr (std::is_same_v<RealOf<Stored>, float>) {
      if (job.streams.codes) return nearest ? fused_rows<Stored, true, FakeQuantWithCodes> : nullptr;
    }
    if (job.options.folds) return nearest ? fused_rows<float, true, FoldedFakeQuant> : nullptr;
    return nearest ? fused_rows<Stored, true, FakeQuant> : fused_rows<Stored, false, FakeQuant>;
  });
}

}  // namespace

bool observes_rows(const Job& job) {
  const Nest& nest = job.nest;
  const Loop &outer = nest.loops[0], &inner = nest.loops[nest.depth - 1];
  const bool in_order = nest.depth == 1 || (nest.depth == 2 && outer.stride[0] == 1 && outer.block[0] == 1);
  return in_order && inner.stride[0] == 0 && aligned(job.streams) && row_length(job) % kByteBits == 0 &&
         row_units(job) <= kMostTurns * kHeld * kBlockThreads &&
         (!(job.streams.mask || job.streams.codes) || job.size % kMaskBits == 0) && kernel_for(job);
}

void observe_rows(const Job& job, Stream stream) {
  // A team's load is at least a sector, and at least a byte of the mask.
  const int64_t least =
      std::max<int64_t>(kSectorBytes, kByteBits * size_of(job.streams.in_dtype)) / sizeof(uint4);
  const int64_t units = row_units(job), enough = std::bit_ceil<uint64_t>(ceil_div(units, kHeld));
  const Teams teams(std::clamp<int64_t>(enough, least, kBlockThreads));
  const int turns = ceil_div(units, kHeld * teams.lanes());
  launch_warps(kernel_for(job), teams.warps(job.observation.groups), stream,
               Rows{job.options, job.streams, job.gate, job.observation, teams, int(units), turns});
}

}  // namespace qk::cuda
