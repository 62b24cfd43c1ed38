// Finds the scales of a block format and rounds to them, while reading each block from memory once.
//
// Choosing a scale takes about a hundred instructions, so a thread should have many elements for each. It
// takes a *word*: the 32 neighbours that one word of the mask stands for. That is two short blocks, a whole
// one, or a team's share of a longer one. A warp moves its words to and from shared memory together, so that
// neighbouring threads still touch neighbouring bytes.

#include <algorithm>

#include "core/block_job.h"
#include "cuda/blocks.h"
#include "cuda/divisor.cuh"
#include "cuda/switches.cuh"
#include "cuda/teams.cuh"

namespace qk::cuda {
namespace {

struct Runs {
  Options options;
  Streams streams;
  Parameter gate, tensor_scale;
  BlockResults results;
  Teams teams;
  int64_t rows;             // a team's blocks are a row
  int words, turns, parts;  // of a row: its parts are its blocks
};

// A thread's word, in shared memory.
template <class Stored>
class Word {
 public:
  static constexpr int kCount = kPerUnit<Stored>, kUnits = kMaskBits / kCount;

  __device__ Word(const Runs& a, int64_t row)
      : streams_(a.streams),
        first_(unsigned(row) * a.words),
        words_(row < a.rows ? a.words : 0),
        teams_(a.teams) {}

  __device__ bool exists() const { return index_ != kAbsent; }
  __device__ unsigned index() const { return index_; }
  __device__ Unit<Stored>& unit(int k) const { return slot(lane_index(), k); }

  __device__ __forceinline__ void load(int turn) {
    const unsigned position = turn * teams_.lanes() + teams_.lane();
    index_ = position < words_ ? first_ + position : kAbsent;
    move([&](Unit<Stored>& staged, uint64_t at) {
      staged = static_cast<const Unit<Stored>*>(streams_.x)[at];
    });
  }
  __device__ __forceinline__ void store() const {
    move([&](const Unit<Stored>& staged, uint64_t at) {
      static_cast<Unit<Stored>*>(streams_.out)[at] = staged;
    });
  }

  __device__ __forceinline__ void include_in(Range<float>& range, int begin, int end, bool both_ends) const {
    if (!exists()) return;
    if (both_ends) {
      for (int k = begin; k < end; ++k) {
        const Unit<Stored> x = unit(k);
        for (int i = 0; i < kCount; ++i) range.include_any(x.at(i));
      }
      return;
    }
    int32_t most = 0;  // as integers, magnitudes keep their order, and NaN lies above them all
    for (int k = begin; k < end; ++k) {
      const Unit<Stored> x = unit(k);
      for (int i = 0; i < kCount; ++i) most = at_least(most, reinterpret<int32_t>(x.at(i)) & INT32_MAX);
    }
    range.include_any(reinterpret<float>(most));
  }

 private:
  static constexpr unsigned kAbsent = ~0u;

  // A spare unit after each word puts the same unit of neighbouring words in different banks.
  static __device__ Unit<Stored>& slot(int lane, int k) {
    __shared__ Unit<Stored> stage[kBlockThreads][kUnits + 1];
    return stage[threadIdx.x / kWarp * kWarp + lane][k];
  }

  template <class Move>
  __device__ __forceinline__ void move(Move move_unit) const {
    const int k = unsigned(lane_index()) % kUnits;
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kUnits; ++round) {
      const int owner = round * (kWarp / kUnits) + unsigned(lane_index()) / kUnits;
      const unsigned index = __shfl_sync(kAllLanes, index_, owner);
      if (index != kAbsent) move_unit(slot(owner, k), uint64_t{index} * kUnits + k);
    }
    __syncwarp();
  }

  const Streams& streams_;
  unsigned first_, words_, index_ = kAbsent;
  const Teams& teams_;
};

// Rounds units [begin, end) of the word. Returns their flags, in their places.
template <class Stored, class Formula>
__device__ __forceinline__ uint32_t round_units(const Formula& formula, const BlockParams<float>& p,
                                                const Word<Stored>& word, int begin, int end, void* codes) {
  constexpr int kCount = Word<Stored>::kCount;
  uint32_t flags = 0;
#pragma unroll 1
  for (int k = begin; k < end; ++k) {
    const Unit<Stored> x = word.unit(k);
    if constexpr (std::is_same_v<Formula, BlockQuant>) {
      int32_t q[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) q[i] = formula(x.at(i), p);
      using Codes = Unit<uint8_t, kCount>;
      static_cast<Codes*>(codes)[uint64_t{word.index()} * word.kUnits + k] = Codes::of(q);
    } else {
      float y[kCount];
      uint32_t inside = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto result = formula(x.at(i), p);
        y[i] = result.value;
        inside |= result.inside ? 1u << i : 0;
      }
      word.unit(k) = Unit<Stored>::of(y);
      flags |= inside << k * kCount;
    }
  }
  return flags;
}

template <class Stored>
constexpr DType kDTypeOf = sizeof(Stored) == 4                ? DType::kFloat32
                           : std::is_same_v<Stored, BFloat16> ? DType::kBFloat16
                                                              : DType::kFloat16;

// kMethod is the index of a named method, or -1.
template <class Stored, class Formula, int kMethod = -1>
__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks)
    fused_runs(const __grid_constant__ Runs a) {
  constexpr bool kCodes = std::is_same_v<Formula, BlockQuant>;
  constexpr bool kMayMask = kMethod < 0 || named_method(kMethod < 0 ? 0 : kMethod).may_mask;
  const int64_t row = a.teams.index();
  Word<Stored> word(a, row);
  word.load(a.turns - 1);

  Options options = a.options;
  if constexpr (kMethod >= 0) named_method(kMethod).assume(options);
  options.format.input = kDTypeOf<Stored>;
  options.bypass = false;
  const Formula formula(options);
  const bool bypass = behind_gate(a.options, a.gate).bypass;
  const float g = options.format.tensor_scale == TensorScale::kNone ? 1 : a.tensor_scale.value<float>();

  // Only a row of one word has two parts, and so those take one turn.
  uint32_t flags = 0;
  const int units = word.kUnits >> (a.parts - 1);
#pragma unroll 1
  for (int part = 0; part < a.parts; ++part) {
    const int begin = part * units, end = begin + units;
    auto range = Range<float>::empty();
#pragma unroll 1
    for (int turn = a.turns - 1;
         word.include_in(range, begin, end, options.format.needs_both_ends()), turn > 0;) {
      word.load(--turn);
    }
    range = a.teams.fold(range);
    const int64_t index = row * a.parts + part;
    if (options.format.rule == Rule::kSignedMax && row < a.rows && ends_tie(range)) {
      const Streams typed{.x = a.streams.x, .in_dtype = kDTypeOf<Stored>};
      range = first_peak(typed, index * (a.words * units * word.kCount), 1, range);
    }
    const Block<float> block = formula.choose(range, g);
    if (kCodes && row < a.rows && a.teams.lane() == 0)
      store_block(a.results, options.format.offset, index, block);

#pragma unroll 1
    for (int turn = 0; turn < a.turns; ++turn) {
      if (turn > 0) word.load(turn), flags = 0;
      if (word.exists() && !bypass) flags |= round_units(formula, block, word, begin, end, a.streams.out);
      if (kCodes || end < word.kUnits) continue;
      word.store();
      if (kMayMask && a.streams.mask && word.exists()) a.streams.mask[word.index()] = bypass ? ~0u : flags;
    }
  }
}

auto kernel_for(const Job& job) {
  return visit_floats(job.streams.in_dtype, [&]<class Stored>(Stored) {
    void (*kernel)(Runs) = nullptr;
    if constexpr (sizeof(Stored) < 8) {
      if (job.op == Op::kBlockQuant) return kernel = fused_runs<Stored, BlockQuant>;
      kernel = fused_runs<Stored, BlockFakeQuant>;
    }
    if constexpr (sizeof(Stored) == 4 || std::is_same_v<Stored, BFloat16>) {
      for_each_named_method([&]<int kMethod>() {
        if (named_method(kMethod).matches(job.options, job.streams.mask))
          kernel = fused_runs<Stored, BlockFakeQuant, kMethod>;
      });
    }
    return kernel;
  });
}

struct Finishing {
  Job job;
  Origins<Divisor> origins;
};

__global__ void __launch_bounds__(kBlockThreads) finish_each(const __grid_constant__ Finishing a) {
  const int64_t block = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (block < a.job.observation.groups) finish_block(a.job, a.origins, block);
}

}  // namespace

bool rounds_runs(const Job& job) {
  return fused_run(job) > 0 && aligned(job.streams) && job.size / kMaskBits <= thresholds.longest_short_index;
}

void round_runs(const Job& job, Stream stream) {
  const int64_t run = fused_run(job), words = ceil_div(run, kMaskBits), rows = job.size / kMaskBits / words;
  const Teams teams(std::bit_ceil<uint64_t>(std::min<int64_t>(words, kBlockThreads)));
  launch_warps(kernel_for(job), teams.warps(rows), stream,
               Runs{job.options, job.streams, job.gate, job.params[2], job.blocks, teams, rows, int(words),
                    int(ceil_div(words, teams.lanes())), run == kShortestRun ? 2 : 1});
}

void finish_blocks(const Job& job, Stream stream) {
  if (!needs_finishing(job)) return;
  launch_warps(finish_each, ceil_div(job.observation.groups, kWarp), stream,
               Finishing{job, Origins<Divisor>(job.nest)});
}

}  // namespace qk::cuda
