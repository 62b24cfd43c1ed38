// The kernels that apply a formula to each element.
#pragma once

#include "cuda/geometry.cuh"
#include "cuda/parameters.cuh"
#include "cuda/switches.cuh"

namespace qk::cuda {

struct MapArguments {
  Options options;
  TiledStreams streams;
  Parameters parameters;
  Parameter gate;
  int64_t begin, end;
};

template <class Geometry>
struct TiledArguments : MapArguments {
  Geometry geometry;
};

template <class Out>
struct Outcome {
  Out value;
  bool inside;
  int32_t code = 0;
  bool has_code = false;
};

// The formula's result in one form, whatever it takes and gives.
template <class Formula, class In>
__device__ __forceinline__ auto evaluate(const Formula& formula, const ScalarParams<Formula>& p, In x,
                                         In second, bool inside) {
  if constexpr (Adding<Formula>) {
    return Outcome<float>{formula(x, second, p), true};
  } else if constexpr (Masking<Formula>) {
    const auto y = formula(x, inside, p);
    return Outcome<std::decay_t<decltype(y)>>{y, true};
  } else if constexpr (Encoding<Formula>) {
    const auto y = formula(x, p);
    return Outcome<In>{y.value, y.inside, y.code, y.has_code};
  } else if constexpr (const auto y = formula(x, p); HasFlag<decltype(y)>) {
    return Outcome<decltype(y.value)>{y.value, bool(y.inside)};
  } else if constexpr (Number<std::decay_t<decltype(y)>>) {
    return Outcome<std::decay_t<decltype(y)>>{y, true};
  } else {
    return Outcome<int32_t>{y.clamped(), true};
  }
}

template <class Formula>
using OutOf =
    decltype(evaluate(std::declval<Formula>(), {}, typename Formula::In{}, typename Formula::In{}, true)
                 .value);

// What a kernel may take for granted. kNearest says that the rounding is half_even, which takes a switch out
// of the loop. kDType is that of both input and output, and saves the registers that other dtypes would tie
// up.
template <bool kIsNearest = false, DType kDType = DType::kNone>
struct Known {
  static constexpr bool kNearest = kIsNearest;

  template <class Formula>
  static __device__ __forceinline__ Options options(const MapArguments& a) {
    Options options = Gated<Formula> ? behind_gate(a.options, a.gate) : a.options;
    if (kNearest) options.rounding = Rounding::kHalfEven;
    return options;
  }
  static __device__ DType dtype(DType given) { return kDType == DType::kNone ? given : kDType; }
};

// `s` is the whole streams, wound on to the tile's beginning. params_at(tile, row, column) gives the
// parameters for each element of the thread's patch.
template <class Facts, class Formula, class ParamsAt>
__device__ __forceinline__ void map_tile(const Formula& formula, const Streams& whole, const Streams& s,
                                         const Tile& tile, ParamsAt params_at) {
  using In = typename Formula::In;
  const Patch<In> x = tile.load<In>(s.x, Facts::dtype(s.in_dtype));
  Patch<In> second{};
  Flags saved, inside, has_code;
  if constexpr (Adding<Formula>) second = tile.load<In>(s.second, s.in_dtype);
  if constexpr (Masking<Formula>) saved = tile.load_mask(s.mask);

  Patch<OutOf<Formula>> y;
  Patch<int32_t> codes;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const auto outcome =
          evaluate(formula, params_at(tile, i, j), x.at[i][j], second.at[i][j], saved.at(i, j));
      y.at[i][j] = outcome.value;
      inside.set(i, j, outcome.inside);
      codes.at[i][j] = outcome.code;
      has_code.set(i, j, outcome.has_code);
    }
  }

  if (whole.out) tile.store<std::is_same_v<Formula, CastDeq>>(s, Facts::dtype(s.out_dtype), y);
  if (!Masking<Formula> && whole.mask) tile.store_mask(s.mask, inside);
  if constexpr (Encoding<Formula>) {
    tile.store<false>({.out = s.codes}, DType::kUInt8, codes);
    tile.store_mask(s.has_code, has_code);
  }
}

// All of a warp's turns, from `tile` on.
template <class Facts, class Formula, class ParamsAt>
__device__ __forceinline__ void take_turns(const MapArguments& a, const Options& options, Tile tile,
                                           ParamsAt params_at) {
  const Streams own = a.streams.from(tile.begin());
  const auto turns = [&](const Options& known) {
#pragma unroll 1
    for (; tile.has_row(0); tile.advance()) map_tile<Facts>(Formula(known), a.streams, own, tile, params_at);
  };
  if constexpr (Gated<Formula> && !std::is_base_of_v<Blocks, Formula>) {
    visit_switches<Facts::kNearest && !Folding<Formula>>(options, turns);
  } else {
    turns(options);
  }
}

// The blocks that must fit on a multiprocessor, which sets the registers that a thread may have. float64,
// codes, and four columns of fixed-point parameters need more than most. fake_quant moves the fewest bytes in
// a turn.
template <class Forms, class Formula = typename Forms::Narrow>
inline constexpr int kResidentBlocksOf = sizeof(OutOf<Formula>) == 8 || sizeof(typename Formula::In) == 8 ? 1
                                         : sizeof(ScalarParams<Formula>) > 24 || Encoding<Formula>        ? 2
                                         : kIs<FakeQuant, Formula> ? 4
                                                                   : kLeastResidentBlocks;

// Aligned memory whose parameters repeat. A thread keeps those of its four columns in registers.
template <class Forms, class Facts>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocksOf<Forms>)
    map_slabs(const __grid_constant__ TiledArguments<Slabs> a) {
  const Options options = Facts::template options<typename Forms::Wide>(a);
  Tile tile = a.geometry.first_tile(a.end);
  if (!tile.has_row(0)) return;
  tile.prefetch(a.streams);  // it travels while the parameters are prepared

  a.parameters.choose_form<Forms>(options, [&]<class Formula>(const Formula& formula) {
    // Each column is shifted in from the right, since registers cannot be indexed in a loop that stays
    // rolled.
    ScalarParams<Formula> columns[kPack] = {};
    bool suits = true;
#pragma unroll 1
    for (int j = 0; j < kPack; ++j) {
      for (int k = 1; k < kPack; ++k) columns[k - 1] = columns[k];
      if (j > 0 && !a.geometry.by_column) continue;
      suits &=
          a.parameters.prepare<Forms>(formula, tile.begin() + tile.pack_offset(0) + j, columns[kPack - 1]);
    }
    if (!__all_sync(kAllLanes, suits)) return false;

    take_turns<Facts, Formula>(a, options, tile, [&](const Tile&, int, int j) { return columns[j]; });
    return true;
  });
}

// A warp's table in shared memory. Its entries are padded so that each is read in as few loads as can be.
inline constexpr int kTableBytes = 2048;
template <class Formula>
struct alignas(sizeof(ScalarParams<Formula>) > 8 ? 16 : 8) Entry {
  ScalarParams<Formula> params;
};

__device__ inline void* table_memory() {
  __shared__ uint4 tables[kBlockWarps][kTableBytes / sizeof(uint4)];
  return tables[threadIdx.x / kWarp];
}

// Aligned memory whose parameters do not repeat. Each pack looks its own up in the table. If cells end inside
// packs, it looks up those of both its ends, and each element takes one of the two.
static_assert(kTableBytes / 8 <= kTileSize / 2,
              "cells of two elements would fit, and a pack could touch three");
template <class Forms, class Facts, bool kRagged>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocksOf<Forms>)
    map_spans(const __grid_constant__ TiledArguments<Spans> a) {
  const Options options = Facts::template options<typename Forms::Wide>(a);
  const Spans::Span span = a.geometry.span(a.end);
  if (!span.first_tile.has_row(0)) return;
  span.first_tile.prefetch(a.streams);

  a.parameters.choose_form<Forms>(options, [&]<class Formula>(const Formula& formula) {
    auto* table = static_cast<Entry<Formula>*>(table_memory());
    bool suits = true;
#pragma unroll 1
    for (int cell = lane_index(); cell < span.cells; cell += kWarp) {
      const int64_t index = at_most(a.geometry.cell_begin(span.first_cell + cell), a.end - 1);
      suits &= a.parameters.prepare<Forms>(formula, index, table[cell].params);
    }
    __syncwarp();
    if (!__all_sync(kAllLanes, suits)) return false;

    take_turns<Facts, Formula>(a, options, span.first_tile, [&](const Tile& tile, int i, int j) {
      const auto entry = [&](int k) { return a.geometry.entry(span.phase + tile.pack_offset(i) + k); };
      const ScalarParams<Formula> first = table[entry(0)].params;
      if (!kRagged || j == 0) return first;
      const ScalarParams<Formula> last = table[entry(kPack - 1)].params;
      return j < kPack - 1 && entry(j) == entry(0) ? first : last;
    });
    return true;
  });
}

// Any alignment and any layout, and the tail that the other two leave. Each thread takes four elements, a
// warp apart. `begin` starts a word of the mask.
template <class Forms>
__global__ void __launch_bounds__(kBlockThreads) map_elements(const __grid_constant__ MapArguments a) {
  using Formula = typename Forms::Wide;
  using In = typename Formula::In;
  const Streams& s = a.streams;
  const Options options = Known<>::options<Formula>(a);
  const int64_t first = a.begin + int64_t{warp_index()} * kRowLength + lane_index();

  In x[kPack] = {}, second[kPack] = {};
  for (int i = 0; i < kPack; ++i) {
    const int64_t index = first + i * kWarp;
    if (index >= a.end) continue;
    x[i] = load_element<In>(s.x, s.in_dtype, index);
    if constexpr (Adding<Formula>) second[i] = load_element<In>(s.second, s.in_dtype, index);
  }

#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const int64_t index = first + i * kWarp, word = uint64_t(index) / kMaskBits;
    Outcome<OutOf<Formula>> outcome{};
    if (index < a.end) {
      const bool inside = Masking<Formula> && (s.mask[word] >> lane_index() & 1);
      a.parameters.choose_form<Forms>(options, [&]<class Form>(const Form& formula) {
        ScalarParams<Form> p;
        if (!a.parameters.prepare<Forms>(formula, index, p)) return false;
        outcome = evaluate(formula, p, x[i], second[i], inside);
        return true;
      });
      if (s.out) store_element(s, index, outcome.value);
      if constexpr (Encoding<Formula>) s.codes[index] = uint8_t(outcome.code);
    }
    const auto store_flags = [&](uint32_t* mask, bool flag) {
      const uint32_t flags = __ballot_sync(kAllLanes, flag);
      if (lane_index() == 0 && index < a.end) mask[word] = flags;
    };
    if (!Masking<Formula> && s.mask) store_flags(s.mask, outcome.inside);
    if constexpr (Encoding<Formula>) store_flags(s.has_code, outcome.has_code);
  }
}

}  // namespace qk::cuda
