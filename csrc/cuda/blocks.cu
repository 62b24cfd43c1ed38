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

// A team takes a row, which is one block or two short ones.
struct Runs {
  Options options;
  Streams streams;
  Parameter gate, tensor_scale;
  BlockResults results;
  Teams teams;
  unsigned rows, words;  // the second of a row
  int turns, parts;      // a row's parts are its blocks
};

// A thread's word, in shared memory.
template <class Stored>
class Word {
 public:
  static constexpr int kCount = kPerUnit<Stored>, kUnits = kMaskBits / kCount;

  // Its word is `index` if that is below `end`.
  __device__ __forceinline__ void load(const void* x, unsigned index, unsigned end) {
    index_ = index < end ? index : kAbsent;
    move(static_cast<const Unit<Stored>*>(x), [](auto& staged, auto& global) { staged = global; });
  }
  __device__ __forceinline__ void store(void* out) const {
    move(static_cast<Unit<Stored>*>(out), [](auto& staged, auto& global) { global = staged; });
  }

  __device__ bool exists() const { return index_ != kAbsent; }
  __device__ unsigned index() const { return index_; }
  __device__ Unit<Stored>& unit(int k) const { return slot(lane_index(), k); }

  __device__ __forceinline__ void include_in(Range<float>& range, int first, int units,
                                             bool both_ends) const {
    if (!exists()) return;
    if (both_ends) {
      for (int k = 0; k < units; ++k) {
        const Unit<Stored> x = unit(first + k);
        for (int i = 0; i < kCount; ++i) range.include_any(x.at(i));
      }
      return;
    }
    uint32_t most = 0;  // as integers, magnitudes keep their order, and NaN lies above them all
    for (int k = 0; k < units; ++k) {
      const Unit<Stored> x = unit(first + k);
      for (int i = 0; i < kCount; ++i) most = at_least(most, without_sign(x, i));
    }
    range.include_any(reinterpret<float>(most >> 1 & kOwnBits));
  }

 private:
  static constexpr unsigned kAbsent = ~0u;
  static constexpr bool kPairs = std::is_same_v<Stored, BFloat16>;
  static constexpr uint32_t kOwnBits = kPairs ? 0xFFFF0000 : ~0u;

  // Element i's bits, shifted up by one. Below a bfloat16 may lie its neighbour's, which can only break ties.
  static __device__ uint32_t without_sign(const Unit<Stored>& x, int i) {
    if constexpr (kPairs) return x.words[i / 2] << (i % 2 ? 1 : 17);
    return reinterpret<uint32_t>(x.at(i)) << 1;
  }

  // A spare unit after each word puts the same unit of neighbouring words in different banks.
  static __device__ Unit<Stored>& slot(int lane, int k) {
    __shared__ Unit<Stored> stage[kBlockThreads][kUnits + 1];
    return stage[threadIdx.x / kWarp * kWarp + lane][k];
  }

  template <class Global, class Move>
  __device__ __forceinline__ void move(Global* array, Move move_unit) const {
    const unsigned k = unsigned(lane_index()) % kUnits;
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kUnits; ++round) {
      const int owner = round * (kWarp / kUnits) + unsigned(lane_index()) / kUnits;
      const unsigned index = __shfl_sync(kAllLanes, index_, owner);
      if (index != kAbsent) move_unit(slot(owner, k), array[index * kUnits + k]);
    }
    __syncwarp();
  }

  unsigned index_ = kAbsent;
};

// Rounds some of the word's units. Returns their flags, in their places.
template <int kUnroll, class Stored, class Formula>
__device__ __forceinline__ uint32_t round_units(const Formula& formula, const BlockParams<float>& p,
                                                const Word<Stored>& word, int first, int units, void* codes) {
  constexpr int kCount = Word<Stored>::kCount;
  uint32_t flags = 0;
#pragma unroll kUnroll
  for (int n = 0; n < units; ++n) {
    const int k = first + n;
    const Unit<Stored> x = word.unit(k);
    if constexpr (std::is_same_v<Formula, BlockQuant>) {
      int32_t q[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) q[i] = formula(x.at(i), p);
      using Codes = Unit<uint8_t, kCount>;
      static_cast<Codes*>(codes)[word.index() * word.kUnits + k] = Codes::of(q);
    } else {
      float y[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto result = formula(x.at(i), p);
        y[i] = result.value;
        if (result.inside) flags |= 1u << (k * kCount + i);
      }
      word.unit(k) = Unit<Stored>::of(y);
    }
  }
  return flags;
}

template <class Stored>
constexpr DType kDTypeOf = sizeof(Stored) == 4                ? DType::kFloat32
                           : std::is_same_v<Stored, BFloat16> ? DType::kBFloat16
                                                              : DType::kFloat16;

// kMethod is the index of a named method, and kParts is a.parts. Neither is known if kParts is 0.
template <class Stored, class Formula, int kMethod = 0, int kParts = 0>
__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks)
    fused_runs(const __grid_constant__ Runs a) {
  constexpr bool kCodes = std::is_same_v<Formula, BlockQuant>;
  constexpr bool kMayMask = kParts == 0 || named_method(kMethod).may_mask;
  // Only a row of one word has two parts.
  const int parts = kParts > 0 ? kParts : a.parts, turns = kParts == 2 ? 1 : a.turns;
  const unsigned row = unsigned(a.teams.index()), lanes = a.teams.lanes();
  const bool exists = row < a.rows;
  const unsigned first_word = row * a.words + a.teams.lane(), end = exists ? (row + 1) * a.words : 0;
  Word<Stored> word;
  const auto load = [&](int turn) { word.load(a.streams.x, first_word + turn * lanes, end); };
  load(turns - 1);

  Options options = a.options;
  if constexpr (kParts > 0) named_method(kMethod).assume(options);
  options.format.input = kDTypeOf<Stored>;
  options.bypass = false;
  const Formula formula(options);
  const bool bypass = behind_gate(a.options, a.gate).bypass;
  const float g = options.format.tensor_scale == TensorScale::kNone ? 1 : a.tensor_scale.value<float>();

  uint32_t flags = 0;
  const int units = word.kUnits >> (parts - 1);
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    auto range = Range<float>::empty();
#pragma unroll 1
    for (int turn = turns - 1;
         word.include_in(range, part * units, units, options.format.needs_both_ends()), turn > 0;) {
      load(--turn);
    }
    if (kParts != 2) range = a.teams.fold(range);
    if (options.format.rule == Rule::kSignedMax && exists && ends_tie(range)) {
      const int64_t origin = int64_t{row * a.words} * kMaskBits + part * kShortestRun;
      range = first_peak({.x = a.streams.x, .in_dtype = kDTypeOf<Stored>}, origin, 1, range);
    }
    const Block<float> block = formula.choose(range, g);
    if (kCodes && exists && a.teams.lane() == 0)
      store_block(a.results, options.format.offset, row * parts + part, block);

#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      if (turn > 0) load(turn), flags = 0;
      if (word.exists() && !bypass) {
        flags |= round_units<(kParts > 0 ? Word<Stored>::kUnits : 1)>(formula, block, word, part * units,
                                                                      units, a.streams.out);
      }
      if (kCodes || part + 1 < parts) continue;
      word.store(a.streams.out);
      if (kMayMask && a.streams.mask && word.exists()) a.streams.mask[word.index()] = bypass ? ~0u : flags;
    }
  }
}

// Only floats are named with short blocks.
auto kernel_for(const Job& job, int parts) {
  return visit_floats(job.streams.in_dtype, [&]<class Stored>(Stored) {
    void (*kernel)(Runs) = nullptr;
    if constexpr (sizeof(Stored) < 8) {
      if (job.op == Op::kBlockQuant) return kernel = fused_runs<Stored, BlockQuant>;
      kernel = fused_runs<Stored, BlockFakeQuant>;
    }
    if constexpr (sizeof(Stored) == 4 || std::is_same_v<Stored, BFloat16>) {
      for_each_named_method([&]<int kMethod>() {
        if (!named_method(kMethod).matches(job.options, job.streams.mask)) return;
        if (parts == 1) kernel = fused_runs<Stored, BlockFakeQuant, kMethod, 1>;
        if constexpr (named_method(kMethod).is_float) {
          if (parts == 2) kernel = fused_runs<Stored, BlockFakeQuant, kMethod, 2>;
        }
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

// A 16-byte unit's index must fit 31 bits.
bool rounds_runs(const Job& job) {
  return fused_run(job) > 0 && aligned(job.streams) &&
         job.size / kPerUnit<float> <= thresholds.longest_short_index;
}

void round_runs(const Job& job, Stream stream) {
  const int64_t run = fused_run(job), words = ceil_div(run, kMaskBits), rows = job.size / kMaskBits / words;
  const int parts = run == kShortestRun ? 2 : 1;
  const Teams teams(std::bit_ceil<uint64_t>(std::min<int64_t>(words, kBlockThreads)));
  launch_warps(kernel_for(job, parts), teams.warps(rows), stream,
               Runs{job.options, job.streams, job.gate, job.params[2], job.blocks, teams, unsigned(rows),
                    unsigned(words), int(ceil_div(words, teams.lanes())), parts});
}

void finish_blocks(const Job& job, Stream stream) {
  if (!needs_finishing(job)) return;
  launch_warps(finish_each, ceil_div(job.observation.groups, kWarp), stream,
               Finishing{job, Origins<Divisor>(job.nest)});
}

}  // namespace qk::cuda
