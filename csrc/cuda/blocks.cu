// Finds the scales of a block format and rounds to them, while reading each block from memory once.
//
// Choosing a scale takes about a hundred instructions, so a thread should have many elements for each. It
// takes a word (word.cuh), and a team takes a *strip*: the fewest blocks side by side that are whole words
// wide. A word is then two *parts* of different blocks, or else a whole block or a share of one.
//
// Blocks that are one element wide are *columns*. A warp loads 32 rows of their strip and transposes them, so
// that again each thread's word lies in one block, or in two if the warp has two strips.
//
// Blocks that do not fit the words are *ragged*. They are moved element by element, in words that may be
// short. Strips would then share words of the mask, so a second kernel packs their flags.

#include <algorithm>

#include "cuda/blocks.h"
#include "cuda/strips.cuh"
#include "cuda/switches.cuh"
#include "cuda/teams.cuh"

namespace qk::cuda {
namespace {

template <class Geometry>
struct Fused {
  Options options;
  Streams streams;
  Parameter gate, tensor_scale;
  BlockResults results;
  Geometry strips;
  Teams teams, sharers;  // the threads of a strip, and of a block
  int turns, parts;
};

// Rounds some of the word's units. Returns their flags, in their places.
template <int kUnroll, class Stored, class Formula>
__device__ __forceinline__ uint32_t round_units(const Formula& formula, const BlockParams<float>& p,
                                                const Word<Stored>& word, int first, int units) {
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
      word.set_codes(k, Unit<uint8_t, kCount>::of(q));
    } else {
      float y[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto result = formula(x.at(i), p);
        y[i] = result.value;
        if (result.inside) flags |= 1u << (k * kCount + i);
      }
      word.set_unit(k, Unit<Stored>::of(y));
    }
  }
  return flags;
}

template <class Stored>
constexpr DType kDTypeOf = sizeof(Stored) == 4                ? DType::kFloat32
                           : std::is_same_v<Stored, BFloat16> ? DType::kBFloat16
                                                              : DType::kFloat16;

// kMethod is the index of a named method, and kParts is a.parts. Neither is known if kParts is 0.
// Knowing them saves enough registers for a fourth block, which 16-bit data needs to keep memory busy.
template <class Geometry, class Stored, class Formula, int kMethod = 0, int kParts = 0>
__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks + (kParts > 0 && sizeof(Stored) == 2))
    fused_blocks(const __grid_constant__ Fused<Geometry> a) {
  constexpr bool kCodes = std::is_same_v<Formula, BlockQuant>;
  constexpr bool kMayMask = kParts == 0 || named_method(kMethod).may_mask;
  using Result = std::conditional_t<kCodes, uint8_t, Stored>;
  const int parts = kParts > 0 ? kParts : a.parts, turns = kParts == 2 ? 1 : a.turns;
  const Geometry& strips = a.strips;
  const unsigned strip = unsigned(a.teams.index());
  Word<Stored> word;
  const auto place_of = strips.words_of(at_most(strip, strips.count - 1));
  decltype(place_of(0)) place;
  const auto load = [&](int turn) {
    const unsigned n = a.teams.lane() + turn * a.teams.lanes();
    place = place_of(at_most(n, strips.words - 1));
    word.load(a.streams.x, place, strip < strips.count && n < strips.words);
    if (strips.columns) word.template transpose<Stored>();
  };
  load(turns - 1);

  Options options = a.options;
  if constexpr (kParts > 0) named_method(kMethod).assume(options);
  options.format.input = kDTypeOf<Stored>;
  options.bypass = false;
  const Formula formula(options);
  const bool bypass = behind_gate(a.options, a.gate).bypass;
  const float g =
      options.format.tensor_scale == TensorScale::kNone ? 1 : a.tensor_scale.template value<float>();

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
    if (a.sharers.lanes() > 1) range = a.sharers.fold(range);

    const unsigned own = strips.columns && parts == 2 ? (strip & ~1u) + part : strip;  // this part's strip
    const bool exists = own < strips.count;
    if (options.format.rule == Rule::kSignedMax && exists && ends_tie(range)) {
      const BlockPlace at = strips.block(own, part);
      range = first_peak({.x = a.streams.x, .in_dtype = kDTypeOf<Stored>}, at.origin, at.pitch, range);
    }
    const Block<float> block = formula.choose(range, g);
    if (kCodes && exists && a.sharers.lane() == 0) {
      const BlockPlace at = strips.block(own, part);
      if (!at.is_spare) store_block(a.results, options.format.offset, at.index, block);
    }

#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      if (turn > 0) load(turn), flags = 0;
      constexpr int kUnroll = kParts > 0 ? Word<Stored>::kUnits : 1;
      if (!bypass) flags |= round_units<kUnroll>(formula, block, word, part * units, units);
      if (part + 1 < parts) continue;
      if (strips.columns) word.template transpose<Result>();
      word.template store<Result>(a.streams.out, place);
      if (kCodes || !kMayMask || !a.streams.mask) continue;
      word.store_flags(a.streams.mask, bypass ? ~0u : strips.columns ? transposed(flags) : flags);
    }
  }
}

// Only floats are named with blocks of half a word, and only whole rows and columns are commonly ragged.
template <class Geometry>
auto kernel_for(const Job& job, int parts) {
  constexpr bool kRagged = std::is_same_v<Geometry, RaggedStrips>;
  return visit_floats(job.streams.in_dtype, [&]<class Stored>(Stored) {
    void (*kernel)(Fused<Geometry>) = nullptr;
    if constexpr (sizeof(Stored) < 8) {
      if (job.op == Op::kBlockQuant) return kernel = fused_blocks<Geometry, Stored, BlockQuant>;
      kernel = fused_blocks<Geometry, Stored, BlockFakeQuant>;
    }
    if constexpr (!kRagged && (sizeof(Stored) == 4 || std::is_same_v<Stored, BFloat16>)) {
      for_each_named_method([&]<int kMethod>() {
        if (!named_method(kMethod).matches(job.options, job.streams.mask)) return;
        if (parts == 1) kernel = fused_blocks<Geometry, Stored, BlockFakeQuant, kMethod, 1>;
        if constexpr (named_method(kMethod).is_float) {
          if (parts == 2) kernel = fused_blocks<Geometry, Stored, BlockFakeQuant, kMethod, 2>;
        }
      });
    }
    return kernel;
  });
}

template <class Geometry>
void round_strips(const Job& job, const Geometry& strips, Stream stream) {
  const int lanes =
      std::bit_ceil(std::clamp<unsigned>(strips.words, strips.columns ? kHalfWord : 1, kBlockThreads));
  const int parts = (strips.columns ? lanes == kHalfWord : strips.halves) ? 2 : 1;
  const Teams teams(lanes), sharers = strips.columns ? Teams(ceil_div(lanes, kWarp), kWarp) : teams;
  launch_warps(kernel_for<Geometry>(job, parts), teams.warps(strips.count), stream,
               Fused<Geometry>{job.options, job.streams, job.gate, job.params[2], job.blocks, strips, teams,
                               sharers, int(ceil_div(strips.words, lanes)), parts});
}

// A word of two parts stays staged for both, so it takes one turn. A 16-byte unit's index must fit 31 bits.
std::optional<Strips> whole_strips(const Job& job) {
  const auto blocks = rectangles_of(job);
  const bool whole = blocks && (blocks->width != kHalfWord || blocks->height <= kBlockThreads) &&
                     aligned(job.streams) && job.size / kPerUnit<float> <= thresholds.longest_short_index;
  return whole ? std::optional(Strips(job, *blocks)) : std::nullopt;
}

struct Packing {
  RaggedStrips strips;
  const uint32_t* flags;
  uint32_t* mask;
  unsigned size;
};

__global__ void __launch_bounds__(kBlockThreads) pack_flags(const __grid_constant__ Packing a) {
  const unsigned index = blockIdx.x * kBlockThreads + threadIdx.x;
  if (index * kMaskBits < a.size) a.mask[index] = a.strips.packed(a.flags, index, a.size);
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

// A strip takes one block of threads, so large ones must be many. Those no longer stay in a cache. And a
// ragged word costs as much as a full one, so the shortest segments are left to two passes.
bool rounds_at_once(const Job& job) {
  const auto suit = [](const auto& strips) {
    constexpr unsigned kCachedWords = 4 * kBlockThreads, kEnoughStrips = 128;
    return strips.words <= kCachedWords || strips.count >= kEnoughStrips;
  };
  if (const auto strips = whole_strips(job)) return suit(*strips);
  const bool scans = job.op != Op::kTensorScale && !job.blocks.has_ranges;
  const bool fills_words = job.nest.loops[job.nest.depth - 1].extent >= kMaskBits / 4;
  return scans && fills_words && job.size <= thresholds.longest_short_index && suit(RaggedStrips(job));
}

int64_t round_workspace_bytes(const Job& job) {
  if (!job.streams.mask || whole_strips(job)) return 0;
  const RaggedStrips strips(job);
  return int64_t{strips.count} * strips.words * sizeof(uint32_t);
}

void round_at_once(Job job, void* workspace, Stream stream) {
  if (const auto strips = whole_strips(job)) return round_strips(job, *strips, stream);
  const RaggedStrips strips(job);
  uint32_t* const mask = job.streams.mask;
  if (mask) job.streams.mask = static_cast<uint32_t*>(workspace);
  round_strips(job, strips, stream);
  if (!mask) return;
  launch_warps(pack_flags, ceil_div(job.size, kMaskBits * kWarp), stream,
               Packing{strips, job.streams.mask, mask, unsigned(job.size)});
}

void finish_blocks(const Job& job, Stream stream) {
  if (!needs_finishing(job)) return;
  launch_warps(finish_each, ceil_div(job.observation.groups, kWarp), stream,
               Finishing{job, Origins<Divisor>(job.nest)});
}

}  // namespace qk::cuda
