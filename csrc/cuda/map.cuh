// The kernels that apply a formula to each element.
#pragma once

#include "cuda/parameters.cuh"
#include "cuda/switches.cuh"
#include "cuda/tile.cuh"

namespace qk::cuda {

struct MapArguments {
  Options options;
  Streams streams;
  Parameters parameters;
  Parameter gate;
  int64_t begin, end;
  // For map_tiles, which sees the tensor as a matrix with rows of this many tiles' widths.
  Divisor tiles_across;
  bool by_column;  // a patch's columns share their parameters, and not its rows
};

template <class Out>
struct Outcome {
  Out value;
  bool inside;
};

// The formula's result in one form, whatever it takes and gives.
template <class Formula, class In>
__device__ __forceinline__ auto evaluate(const Formula& formula, const ScalarParams<Formula>& p, In x,
                                         In second, bool inside) {
  if constexpr (Adding<Formula>) {
    return Outcome<float>{formula(x, second, p), true};
  } else if constexpr (Masking<Formula>) {
    return Outcome<In>{formula(x, inside, p), true};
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

template <class Formula>
__device__ __forceinline__ Options options_for(const MapArguments& a) {
  return Gated<Formula> ? behind_gate(a.options, a.gate) : a.options;
}

// Whole rows of aligned memory. A thread prepares parameters kGroups times for its patch: once, or once for
// each row or column. kNearest says that the rounding is half_even, which takes a switch out of the loop.
template <class Forms, int kGroups, bool kNearest>
__global__ void __launch_bounds__(kBlockThreads,
                                  sizeof(OutOf<typename Forms::Wide>) == 8 ? 1 : kLeastResidentBlocks)
    map_tiles(const __grid_constant__ MapArguments a) {
  using Formula = typename Forms::Wide;
  using In = typename Formula::In;
  const Streams& s = a.streams;
  Options options = options_for<Formula>(a);
  if (kNearest) options.rounding = Rounding::kHalfEven;

  int64_t band = warp_index();
  const int64_t column = a.tiles_across.take_digit(band) * kRowLength,
                pitch = a.tiles_across.value() * kRowLength;
  const Tile tile(band * kRows * pitch + column, pitch, a.end);
  if (!tile.has_row(0)) return;

  const bool by_column = kGroups > 1 && a.by_column;
  const Patch<In> x = tile.load<In>(s.x, s.in_dtype).transposed_if(by_column);
  Patch<In> second{};
  Flags saved, inside;
  if constexpr (Adding<Formula>) second = tile.load<In>(s.second, s.in_dtype);
  if constexpr (Masking<Formula>) saved = tile.load_mask(s.mask);

  Patch<OutOf<Formula>> y;
  const auto apply = [&](const Options& known) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int64_t index =
          by_column ? tile.pack_begin(0) + group : tile.pack_begin(tile.has_row(group) ? group : 0);
      a.parameters.prepare<Forms>(known, index, [&](const auto& formula, const auto& p) {
#pragma unroll
        for (int i = group; i < (kGroups == 1 ? kRows : group + 1); ++i) {
#pragma unroll
          for (int j = 0; j < kPack; ++j) {
            const auto outcome = evaluate(formula, p, x.at[i][j], second.at[i][j], saved.at(i, j));
            y.at[i][j] = outcome.value;
            inside.set(i, j, outcome.inside);
          }
        }
      });
    }
  };
  if constexpr (Gated<Formula> && kNearest) {
    visit_switches(options, apply);
  } else {
    apply(options);
  }

  if (s.out) tile.store(s, y.transposed_if(by_column));
  if (!Masking<Formula> && s.mask) tile.store_mask(s.mask, inside.transposed_if(by_column));
}

// Any alignment and any layout, and the tail that map_tiles leaves. Each thread takes four elements, a warp
// apart. `begin` starts a word of the mask.
template <class Forms>
__global__ void __launch_bounds__(kBlockThreads) map_elements(const __grid_constant__ MapArguments a) {
  using Formula = typename Forms::Wide;
  using In = typename Formula::In;
  const Streams& s = a.streams;
  const Options options = options_for<Formula>(a);
  const int64_t first = a.begin + warp_index() * kRowLength + lane_index();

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
      a.parameters.prepare<Forms>(options, index, [&](const auto& formula, const auto& p) {
        outcome = evaluate(formula, p, x[i], second[i], inside);
      });
      if (s.out) store_element(s, index, outcome.value);
    }
    if (Masking<Formula> || !s.mask) continue;
    const uint32_t flags = __ballot_sync(kAllLanes, outcome.inside);
    if (lane_index() == 0 && index < a.end) s.mask[word] = flags;
  }
}

}  // namespace qk::cuda
