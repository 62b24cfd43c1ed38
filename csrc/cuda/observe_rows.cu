// Observes and fake-quantizes rows (channels of a weight, tokens, blocks) while reading them from memory
// once.
//
// A team takes a row, and holds up to 16 KB of it in registers. A longer row takes several turns, and all but
// one of those are read again, from the cache.

#include <algorithm>

#include "core/quant.h"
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
  using Real = decltype(decode(Stored{}));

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

  // Returns the flags, in a byte for each unit.
  __device__ __forceinline__ uint32_t fake_quantize(const Options& options, const GroupState& state) const {
    const FakeQuant<Integers<Real>> formula(options);
    const auto p = formula.prepare(state.scale, state.zero_point);
    uint32_t flags = 0;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (!has(k)) continue;
      Real y[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto result = formula(held_[k].at(i), p);
        y[i] = result.value;
        flags |= uint32_t{result.inside} << (k * kByteBits + i);
      }
      static_cast<Unit<Stored>*>(streams_.out)[unit(k)] = Unit<Stored>::of(y);
    }
    return flags;
  }

  __device__ __forceinline__ void store_mask(uint32_t flags) const {
    constexpr int kPerByte = kByteBits / kCount;
    flags <<= lane_ % kPerByte * kCount;
    for (int distance = 1; distance < kPerByte; distance *= 2) {
      flags |= __shfl_xor_sync(kAllLanes, flags, distance);
    }
    uint8_t* bytes = reinterpret_cast<uint8_t*>(streams_.mask);
    for (int k = 0; k < kHeld; ++k) {
      if (has(k) && lane_ % kPerByte == 0) bytes[unit(k) / kPerByte] = uint8_t(flags >> k * kByteBits);
    }
  }

 private:
  static constexpr int kCount = kPerUnit<Stored>;

  __device__ unsigned position(int k) const { return (turn_ * kHeld + k) * lanes_ + lane_; }
  __device__ bool has(int k) const { return position(k) < units_; }
  __device__ uint64_t unit(int k) const { return first_ + position(k); }

  const Streams& streams_;
  uint64_t first_;
  unsigned units_, lane_, lanes_, turn_ = 0;
  Unit<Stored> held_[kHeld] = {};
};

// kNearest says that the rounding is half_even, which takes a switch out of the loop.
template <class Stored, bool kNearest>
__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks)
    fused_rows(const __grid_constant__ Rows a) {
  const Observation& o = a.observation;
  const bool observing = o.enabled.is_set();
  if (!observing && !a.streams.out) return;

  const int64_t row = a.teams.index();
  Fragment<Stored> fragment(a, row);
  fragment.load(observing ? a.turns - 1 : 0);
  // Every lane works out the new state, which is quicker than being told it.
  GroupState state = row < o.groups ? load_state(o.state.from(row)) : GroupState{.scale = 1};
  const float eps = o.eps.value<float>();
  Options options = behind_gate(a.options, a.gate);
  if (kNearest) options.rounding = Rounding::kHalfEven;

  if (observing) {
    auto batch = Range<float>::empty();
    for (int turn = a.turns - 1; fragment.include_in(batch), turn > 0;) fragment.load(--turn);
    state = o.observer(options, eps, state, a.teams.fold(batch));
    if (row < o.groups && a.teams.lane() == 0) store_state(o.state.from(row), state);
  }

  for (int turn = 0; a.streams.out && turn < a.turns; ++turn) {
    if (turn > 0) fragment.load(turn);
    uint32_t flags;
    visit_switches(options, [&](const Options& known) { flags = fragment.fake_quantize(known, state); });
    if (a.streams.mask) fragment.store_mask(flags);
  }
}

int64_t row_length(const Job& job) { return job.nest.loops[job.nest.depth - 1].extent; }
int64_t row_units(const Job& job) { return row_length(job) * size_of(job.streams.in_dtype) / sizeof(uint4); }

}  // namespace

bool observes_rows(const Job& job) {
  const Nest& nest = job.nest;
  const Loop &outer = nest.loops[0], &inner = nest.loops[nest.depth - 1];
  const bool in_order = nest.depth == 1 || (nest.depth == 2 && outer.stride[0] == 1 && outer.block[0] == 1);
  return in_order && inner.stride[0] == 0 && aligned(job.streams) && row_length(job) % kByteBits == 0 &&
         row_units(job) <= kMostTurns * kHeld * kBlockThreads &&
         (job.streams.mask == nullptr || job.size % kMaskBits == 0);
}

void observe_rows(const Job& job, Stream stream) {
  // A team's load is at least a sector, and at least a byte of the mask.
  const int64_t least =
      std::max<int64_t>(kSectorBytes, kByteBits * size_of(job.streams.in_dtype)) / sizeof(uint4);
  const int64_t units = row_units(job), enough = std::bit_ceil<uint64_t>(ceil_div(units, kHeld));
  const Teams teams(std::clamp<int64_t>(enough, least, kBlockThreads));
  const int turns = ceil_div(units, kHeld * teams.lanes());
  const auto kernel = visit_floats(job.streams.in_dtype, [&]<class Stored>(Stored) {
    return job.options.rounding == Rounding::kHalfEven ? fused_rows<Stored, true> : fused_rows<Stored, false>;
  });
  launch_warps(kernel, teams.warps(job.observation.groups), stream,
               Rows{job.options, job.streams, job.gate, job.observation, teams, int(units), turns});
}

}  // namespace qk::cuda
