// Finds the scales of a block format and rounds to them, while reading each block from memory once.
//
// Choosing a scale takes about a hundred instructions, so a thread should have many elements for each. It
// takes a word (word.cuh), and a team takes a *strip*: the fewest blocks side by side that are whole words
// wide. A word is then two *parts* of different blocks, or else a whole block or a share of one.
//
// Blocks that are one element wide are *columns*. A warp loads 32 rows of their strip and transposes them, so
// that again each thread's word lies in one block, or in two if the warp has two strips.

#include <algorithm>

#include "core/block_job.h"
#include "cuda/blocks.h"
#include "cuda/divisor.cuh"
#include "cuda/switches.cuh"
#include "cuda/teams.cuh"
#include "cuda/word.cuh"

namespace qk::cuda {
namespace {

constexpr int64_t kLargestStrip = 1 << 15;  // so that it is still in a cache when it is rounded

// Where each strip's words lie. A *panel* is the strips that lie side by side.
struct Strips {
  explicit Strips(const Job& job, const Rectangles& blocks)
      : count(job.size / blocks.strip()),
        words(blocks.strip() / kMaskBits),
        height(blocks.height),
        pitch(blocks.pitch() / kMaskBits),
        in_row(words / height),
        in_panel(blocks.across / blocks.abreast()) {}

  __device__ unsigned first_word(unsigned strip) const {
    return strip * unsigned(in_row.value()) + in_panel.quotient(strip) * (height - 1) * pitch;
  }
  // From there to the strip's word n.
  __device__ unsigned to_word(unsigned n) const {
    const unsigned column = in_row.take_digit(n);
    return n * pitch + column;
  }

  unsigned count, words, height, pitch;
  Divisor in_row, in_panel;  // a strip's words, and a panel's strips
};

struct Fused {
  Options options;
  Streams streams;
  Parameter gate, tensor_scale;
  BlockResults results;
  Strips strips;
  Teams teams, sharers;  // the threads of a strip, and of a block
  int turns, parts;
  bool columns;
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
template <class Stored, class Formula, int kMethod = 0, int kParts = 0>
__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks)
    fused_blocks(const __grid_constant__ Fused a) {
  constexpr bool kCodes = std::is_same_v<Formula, BlockQuant>;
  constexpr bool kMayMask = kParts == 0 || named_method(kMethod).may_mask;
  using Result = std::conditional_t<kCodes, uint8_t, Stored>;
  const int parts = kParts > 0 ? kParts : a.parts, turns = kParts == 2 ? 1 : a.turns;
  const Strips& strips = a.strips;
  const unsigned strip = unsigned(a.teams.index());
  const unsigned first_word = strips.first_word(at_most(strip, strips.count - 1));
  Word<Stored> word;
  const auto load = [&](int turn) {
    const unsigned n = a.teams.lane() + turn * a.teams.lanes();
    word.load(a.streams.x, first_word + strips.to_word(at_most(n, strips.words - 1)),
              strip < strips.count && n < strips.words);
    if (a.columns) word.template transpose<Stored>();
  };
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
    if (a.sharers.lanes() > 1) range = a.sharers.fold(range);

    const unsigned own = a.columns && parts == 2 ? (strip & ~1u) + part : strip;  // this part's strip
    const bool exists = own < strips.count;
    if (options.format.rule == Rule::kSignedMax && exists && ends_tie(range)) {
      const int64_t origin =
          int64_t{strips.first_word(own)} * kMaskBits + (a.columns ? lane_index() : part * kHalfWord);
      range = first_peak({.x = a.streams.x, .in_dtype = kDTypeOf<Stored>}, origin,
                         a.columns ? int64_t{strips.pitch} * kMaskBits : 1, range);
    }
    const Block<float> block = formula.choose(range, g);
    if (kCodes && exists && a.sharers.lane() == 0) {
      const int64_t index = a.columns ? int64_t{own} * kWarp + lane_index() : own * parts + part;
      store_block(a.results, options.format.offset, index, block);
    }

#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      if (turn > 0) load(turn), flags = 0;
      constexpr int kUnroll = kParts > 0 ? Word<Stored>::kUnits : 1;
      if (!bypass) flags |= round_units<kUnroll>(formula, block, word, part * units, units);
      if (part + 1 < parts) continue;
      if (a.columns) word.template transpose<Result>();
      word.template store<Result>(a.streams.out);
      if (kCodes || !kMayMask || !a.streams.mask) continue;
      word.store_flags(a.streams.mask, bypass ? ~0u : a.columns ? transposed(flags) : flags);
    }
  }
}

// Only floats are named with blocks of half a word.
auto kernel_for(const Job& job, int parts) {
  return visit_floats(job.streams.in_dtype, [&]<class Stored>(Stored) {
    void (*kernel)(Fused) = nullptr;
    if constexpr (sizeof(Stored) < 8) {
      if (job.op == Op::kBlockQuant) return kernel = fused_blocks<Stored, BlockQuant>;
      kernel = fused_blocks<Stored, BlockFakeQuant>;
    }
    if constexpr (sizeof(Stored) == 4 || std::is_same_v<Stored, BFloat16>) {
      for_each_named_method([&]<int kMethod>() {
        if (!named_method(kMethod).matches(job.options, job.streams.mask)) return;
        if (parts == 1) kernel = fused_blocks<Stored, BlockFakeQuant, kMethod, 1>;
        if constexpr (named_method(kMethod).is_float) {
          if (parts == 2) kernel = fused_blocks<Stored, BlockFakeQuant, kMethod, 2>;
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

// A word of two parts stays staged for both, so it takes one turn. A 16-byte unit's index must fit 31 bits.
bool rounds_at_once(const Job& job) {
  const auto blocks = rectangles_of(job);
  return blocks && blocks->strip() <= kLargestStrip &&
         (blocks->width != kHalfWord || blocks->height <= kBlockThreads) && aligned(job.streams) &&
         job.size / kPerUnit<float> <= thresholds.longest_short_index;
}

void round_at_once(const Job& job, Stream stream) {
  const Rectangles blocks = *rectangles_of(job);
  const Strips strips(job, blocks);
  const bool columns = blocks.width == 1;
  const int lanes = std::bit_ceil(std::clamp<unsigned>(strips.words, columns ? kHalfWord : 1, kBlockThreads));
  const int parts = (columns ? lanes : blocks.width) == kHalfWord ? 2 : 1;
  const Teams teams(lanes), sharers = columns ? Teams(ceil_div(lanes, kWarp), kWarp) : teams;
  launch_warps(kernel_for(job, parts), teams.warps(strips.count), stream,
               Fused{job.options, job.streams, job.gate, job.params[2], job.blocks, strips, teams, sharers,
                     int(ceil_div(strips.words, lanes)), parts, columns});
}

void finish_blocks(const Job& job, Stream stream) {
  if (!needs_finishing(job)) return;
  launch_warps(finish_each, ceil_div(job.observation.groups, kWarp), stream,
               Finishing{job, Origins<Divisor>(job.nest)});
}

}  // namespace qk::cuda
