// The inner loops. This file is compiled once for each ISA, with QK_ISA naming it.
//
// All that it emits must lie in that ISA's namespace. An inline function shared with other files could
// otherwise be taken from here by the linker, and run on a processor that lacks the instructions.

#include QK_ISA_HEADER

#include "cpu/hot.h"
#include "cpu/streams.h"
#include "cpu/tables.h"
#include "cpu/walk.h"

namespace qk::cpu::QK_ISA {
namespace {

// Stores that go around the cache save reading the output first. That counts where it is most of the traffic.
template <class Formula>
inline constexpr bool kStreamsOutput = std::is_same_v<Formula, Dequant<Integers<float>, int32_t>>;

// Whether a flagged element's result is the element itself.
template <class Formula>
inline constexpr bool kPassesOn = std::is_same_v<Formula, StraightThrough<typename Formula::In>>;

template <class Formula>
class FormulaKernel final : public Kernel {
  using In = typename Formula::In;
  struct NoSums {};

 public:
  explicit FormulaKernel(const Work& work)
      : options_(work.job.options),
        looks_up_(work.schedule.looks_up()),
        loop_(choose_loop(work.job, looks_up_, hot::kCases<Formula>)) {}

  QK_FLATTEN void fill_tables(const Cells& cells, const Tile& tile) override {
    tables_.fill(Formula(options_), cells, tile);
    if (!looks_up_) tables_.spread(tile);
    cell_of_lane_ = tile.cell_of_lane;
  }
  void apply(const Segment* segments, int64_t steps, const Streams& streams, int64_t lookahead) override {
    (this->*loop_)(segments, steps, streams, lookahead);
  }

  TileSums* sums() {
    if constexpr (Summing<Formula>) return sums_;
    return nullptr;
  }

 private:
  using Loop = void (FormulaKernel::*)(const Segment*, int64_t, const Streams&, int64_t);

  template <Case... kHot>
  static Loop choose_loop(const Job& job, bool looks_up, Cases<kHot...>) {
    Loop chosen = looks_up ? &FormulaKernel::loop<Case{.looks_up = true}> : &FormulaKernel::loop<Case{}>;
    // The scalar fallback would gain too little to repay the build time.
    if constexpr (kLanes > 1)
      ((chosen = kHot.matches(job, looks_up) ? &FormulaKernel::loop<kHot> : chosen), ...);
    return chosen;
  }

  template <Case kCase>
  QK_FLATTEN void loop(const Segment* segments, int64_t steps, const Streams& streams, int64_t lookahead) {
    // Local copies: the compiler then knows that no store changes them.
    Options options = options_;
    Streams s = streams;
    kCase.assume(options, s);
    s.past_cache &= kStreamsOutput<Formula>;
    const Formula formula(options);
    const auto run = [&](Segment segment, int64_t begin, int64_t end, auto params_at) {
      if constexpr (Summing<Formula>) {
        map_and_sum(formula, s, segment, begin, end, lookahead, params_at);
      } else {
        const auto take = [&](int64_t step) {
          prefetch_step(s, step + lookahead);
          if constexpr (Encoding<Formula>) prefetch_step(s.codes, DType::kUInt8, step + lookahead);
          map(formula, s, step, params_at);
        };
        if (kPassesOn<Formula> && s.out == s.x) begin = take_where_masked(s.mask, begin, end, take);
        for (int64_t step = begin; step < end; step += kStep) take(step);
      }
    };
    if constexpr (kCase.looks_up) {  // the tile is one segment
      const int32_t* const cells = cell_of_lane_ + segments->entry;
      run(*segments, 0, steps * kStep,
          [&](int64_t i) { return tables_.template look_up_lanes<true>(cells + i); });
    } else {
      tables_.for_each_segment(segments, steps, run);
    }
  }

  // Skips the steps whose flags are all set, as nearly all of a weight's are. It looks at kLanes steps at a
  // time, and returns where the rest begin.
  static QK_INLINE int64_t take_where_masked(const uint32_t* mask, int64_t begin, int64_t end, auto take) {
    for (; begin + kLanes * kStep <= end; begin += kLanes * kStep) {
      uint32_t masked = to_bits(load(mask + begin / kMaskBits) < ~0u);
      for (; masked; masked &= masked - 1) take(begin + __builtin_ctz(masked) * kStep);
    }
    return begin;
  }

  static QK_INLINE void map(const Formula& formula, const Streams& s, int64_t step, auto params_at) {
    const uint64_t word = uint64_t(step) / kMaskBits;
    [[maybe_unused]] uint32_t inside = 0, has_code = 0;
    for (int lane = 0; lane < kStep; lane += kLanes) {
      const int64_t at = step + lane;
      const Vec<In> x = load_input<In>(s.x, s.in_dtype, at);
      if constexpr (Adding<Formula>) {
        store_output(s, at, formula(x, load_input<In>(s.second, s.in_dtype, at), params_at(at)));
      } else if constexpr (Masking<Formula>) {
        store_output(s, at, formula(x, from_bits<In>(s.mask[word] >> lane), params_at(at)));
      } else if constexpr (const auto y = formula(x, params_at(at)); HasFlag<decltype(y)>) {
        // The mask goes first, since that frees the most registers.
        if (s.mask) {
          inside |= to_bits(y.inside) << lane;
          if (lane + kLanes == kStep) s.mask[word] = inside;
        }
        store_output(s, at, y.value);
        if constexpr (Encoding<Formula>) {
          store(s.codes + at, y.code);
          has_code |= to_bits(y.has_code) << lane;
          if (lane + kLanes == kStep) s.has_code[word] = has_code;
        }
      } else {
        store_output(s, at, y);
      }
    }
  }

  // Each of a step's 32 positions has its own running sum, on every ISA, so all add in the same order.
  QK_INLINE void map_and_sum(const Formula& formula, const Streams& s, Segment segment, int64_t begin,
                             int64_t end, int64_t lookahead, auto params_at) {
    constexpr int kParts = kStep / kLanes;
    Vec<In> scale[kParts], zero_point[kParts];
    for (int part = 0; part < kParts; ++part) scale[part] = zero_point[part] = In(0);

    for (int64_t step = begin; step < end; step += kStep) {
      prefetch_step(s, step + lookahead);
      prefetch_step(s.second, s.in_dtype, step + lookahead);
      for (int part = 0; part < kParts; ++part) {
        const int64_t at = step + part * kLanes;
        const auto d = formula(load_input<In>(s.x, s.in_dtype, at), load_input<In>(s.second, s.in_dtype, at),
                               params_at(at));
        if (s.out) store_output(s, at, d.x);
        if (segment.broadcast) {
          scale[part] = scale[part] + d.scale;
          zero_point[part] = zero_point[part] + d.zero_point;
        } else {
          accumulate(sums_[0].by_lane + segment.entry + (at - begin), d.scale);
          accumulate(sums_[1].by_lane + segment.entry + (at - begin), d.zero_point);
        }
      }
    }
    if (!segment.broadcast) return;
    sums_[0].by_cell[segment.entry] += total(scale);
    sums_[1].by_cell[segment.entry] += total(zero_point);
  }

  static QK_INLINE void accumulate(double* sums, Vec<In> terms) {
    store(sums, load(sums) + convert<double>(terms));
  }

  static QK_INLINE In total(const Vec<In>* parts) {
    In sums[kStep];
    for (int lane = 0; lane < kStep; lane += kLanes) store(sums + lane, parts[lane / kLanes]);
    return add_by_halves(sums);
  }

  const Options options_;
  const bool looks_up_;
  const Loop loop_;
  const int32_t* cell_of_lane_;
  Tables<Formula> tables_;
  std::conditional_t<Summing<Formula>, TileSums[2], NoSums> sums_;
};

// Not inlined, so that only the one formula's tables take room on the stack.
template <class Formula>
[[gnu::noinline]] void run_formula(const Work& work, int64_t begin, int64_t end) {
  FormulaKernel<Formula> kernel(work);
  walk(work, begin, end, kernel, kernel.sums());
  if (work.job.streams.past_cache) finish_streaming();
}

}  // namespace

void run_items(const Work& work, int64_t begin, int64_t end) {
  visit_forms(work.job, [&]<class Narrow, class Wide>(Forms<Narrow, Wide>) {
    (work.job.wide ? run_formula<Wide> : run_formula<Narrow>)(work, begin, end);
  });
}

}  // namespace qk::cpu::QK_ISA
