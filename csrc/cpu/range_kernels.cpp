// The inner loops of ranges.h. Like kernels.cpp, this is compiled once for each ISA, and all that it emits
// must lie in that ISA's namespace.
//
// Taking a value in twice changes no range. So a stretch that is no multiple of the vector's length ends with
// a vector that overlaps the one before.

#include QK_ISA_HEADER

#include "cpu/ranges.h"
#include "cpu/streams.h"
#include "cpu/tile.h"

namespace qk::cpu::QK_ISA {
namespace {

using Lanes = Vec<float>;

// x as float32, kLanes elements at a time or singly.
template <DType kDType, bool kFiniteOnly>
struct Input {
  const void* data;

  QK_INLINE Lanes lanes(int64_t at) const {
    if constexpr (kDType == DType::kFloat64) return convert<float>(load_input<double>(data, kDType, at));
    return load_input<float>(data, kDType, at);
  }
  QK_INLINE void prefetch(int64_t at) const { prefetch_step(data, kDType, at); }
  QK_INLINE float element(int64_t at) const { return read_parameter<float>(data, kDType, at); }
  static QK_INLINE void include(auto& range, auto x) {
    kFiniteOnly ? range.include(x) : range.include_any(x);
  }
};

QK_INLINE void visit_input(Scanned x, auto visit) {
  const auto as = [&]<DType kDType>() {
    x.finite_only ? visit(Input<kDType, true>{x.data}) : visit(Input<kDType, false>{x.data});
  };
  if (x.dtype == DType::kFloat32) return as.template operator()<DType::kFloat32>();
  if (x.dtype == DType::kBFloat16) return as.template operator()<DType::kBFloat16>();
  if (x.dtype == DType::kFloat16) return as.template operator()<DType::kFloat16>();
  visit(Input<DType::kFloat64, true>{x.data});
}

// For a length of kLanes or more.
QK_INLINE void for_each_vector(int64_t length, auto visit) {
  for (int64_t at = 0; at < length - kLanes; at += kLanes) visit(at);
  visit(length - kLanes);
}

QK_INLINE Range<Lanes> lanes_of_run(auto x, int64_t begin, int64_t length) {
  auto lanes = Range<Lanes>::empty();
  for_each_vector(length, [&](int64_t at) {
    x.prefetch(begin + at + kLookahead);
    x.include(lanes, x.lanes(begin + at));
  });
  return lanes;
}

QK_INLINE Range<float> range_of_run(auto x, int64_t begin, int64_t length) {
  if (length < kLanes) {
    auto range = Range<float>::empty();
    for (int64_t i = 0; i < length; ++i) x.include(range, x.element(begin + i));
    return range;
  }
  const Range<Lanes> lanes = lanes_of_run(x, begin, length);
  return {fold(lanes.min, kLesser), fold(lanes.max, kGreater)};
}

// Of kLanes runs, with a lane for each. Folding them together costs a third of folding each alone.
QK_INLINE Range<Lanes> ranges_of_runs(auto x, int64_t begin, int64_t length) {
  Register<float> least[kLanes], most[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const Range<Lanes> lanes = lanes_of_run(x, begin + i * length, length);
    fold_parts<1>(lanes.min, least + i, kLesser);
    fold_parts<1>(lanes.max, most + i, kGreater);
  }
  return {fold_each<float>(least, kLesser), fold_each<float>(most, kGreater)};
}

QK_INLINE void merge_into(Range<float*> ranges, int64_t index, Range<float> range) {
  range.merge({ranges.min[index], ranges.max[index]});
  ranges.min[index] = range.min;
  ranges.max[index] = range.max;
}

QK_FLATTEN void include_cells(Scanned input, int64_t cells, int64_t run, Range<float*> ranges,
                              int64_t stride) {
  visit_input(input, [&](auto x) {
    int64_t cell = 0;
    for (; stride == 1 && run >= kLanes && cell + kLanes <= cells; cell += kLanes) {
      Range<Lanes> lanes = ranges_of_runs(x, cell * run, run);
      lanes.merge({load(ranges.min + cell), load(ranges.max + cell)});
      store(ranges.min + cell, lanes.min);
      store(ranges.max + cell, lanes.max);
    }
    for (; cell < cells; ++cell) merge_into(ranges, cell * stride, range_of_run(x, cell * run, run));
  });
}

QK_FLATTEN void include_columns(Scanned input, int64_t rows, int64_t width, Range<float*> ranges) {
  constexpr int64_t kRows = 8;  // few enough streams for the prefetchers to follow
  visit_input(input, [&](auto x) {
    if (width < kLanes) {
      for (int64_t i = 0; i < rows * width; ++i) merge_into(ranges, i % width, range_of_run(x, i, 1));
      return;
    }
    for (int64_t first = 0; first < rows; first += kRows) {
      for_each_vector(width, [&](int64_t column) {
        Range<Lanes> lanes{load(ranges.min + column), load(ranges.max + column)};
        for (int64_t row = first; row < qk::at_most(first + kRows, rows); ++row) {
          x.include(lanes, x.lanes(row * width + column));
        }
        store(ranges.min + column, lanes.min);
        store(ranges.max + column, lanes.max);
      });
    }
  });
}

QK_FLATTEN void update(const Job& job, const ObserverState& state, Range<const float*> batch,
                       int64_t groups) {
  const Observer observer = job.observation.observer;
  const Options options = job.options;
  const float eps = job.observation.eps.value<float>();
  const auto step = [&](int64_t group, auto get, auto put) {
    const ObserverState s = state.from(group);
    using F = decltype(get(s.scale));
    const Observed<F, decltype(get(s.zero_point))> old{
        {get(s.min), get(s.max)}, get(s.scale), get(s.zero_point)};
    const Range<F> seen{get(batch.min + group), get(batch.max + group)};
    const auto next = observer(options, eps, old, s.gain ? seen.times(get(s.gain)) : seen);
    put(s.min, next.range.min);
    put(s.max, next.range.max);
    put(s.scale, next.scale);
    put(s.zero_point, next.zero_point);
  };
  int64_t group = 0;
  for (; group + kLanes <= groups; group += kLanes) {
    step(group, [](const auto* from) { return load(from); }, [](auto* to, auto lanes) { store(to, lanes); });
  }
  for (; group < groups; ++group) {
    step(group, [](const auto* from) { return *from; }, [](auto* to, auto value) { *to = value; });
  }
}

}  // namespace

extern const RangeKernels kRangeKernels = {include_cells, include_columns, update};

}  // namespace qk::cpu::QK_ISA
