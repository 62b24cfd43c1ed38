// An observer's step for one group of elements: its batch's range, the running range, and from that the scale
// and zero point. All of it is in float32.
#pragma once

#include <cfloat>

#include "core/options.h"

namespace qk {

template <class F>
struct Range {
  F min, max;

  // The range of no values.
  static QK_INLINE Range empty() { return {F(INFINITY), F(-INFINITY)}; }

  // A NaN in `other` changes nothing.
  QK_INLINE void merge(const Range& other) {
    min = lesser_number(other.min, min);
    max = greater_number(other.max, max);
  }

  // Takes in x, if it is finite. The sum turns an infinity into NaN, and -0 into +0, so that the order in
  // which values come cannot change a bit.
  QK_INLINE void include(F x) {
    const F finite = x + (x - x);
    merge({finite, finite});
  }

  // Takes in any x, with NaN as +infinity. Which of -0 and +0 is kept depends on their order.
  QK_INLINE void include_any(F x) {
    const F ordered = lesser_number(x, F(INFINITY));
    merge({ordered, ordered});
  }

  // The range of the same values, each times the gain. Rounding keeps their order, so only the ends count.
  QK_INLINE Range times(F gain) const {
    Range products = empty();
    products.include(min * gain);
    products.include(max * gain);
    return products;
  }
};

enum class Update : uint8_t {
  kExtremes,  // the least and the greatest so far
  kAverage,   // old + c * (new - old)
  kBlend,     // c * new + (1 - c) * old, with the batch's range widened to hold 0
  kLatest,    // this batch alone
};

// What an observer keeps for a group.
template <class F, class I>
struct Observed {
  Range<F> range;
  F scale;
  I zero_point;
};

struct Observer {
  Update update = Update::kExtremes;
  bool symmetric = false;
  int32_t symmetric_zero_point = 0;
  float new_weight = 0, old_weight = 0;  // c and 1 - c
  Range<float> fixed = {NAN, NAN};       // an end that is not NaN replaces the batch's

  template <class F, class I>
  QK_INLINE Observed<F, I> operator()(const Options& o, float eps, const Observed<F, I>& old,
                                      Range<F> batch) const {
    const auto no_values = batch.min > batch.max;
    batch = adjusted(o, Range<F>{select(no_values, F(0), batch.min), select(no_values, F(0), batch.max)});
    if (update == Update::kLatest) return with_parameters<F, I>(o, eps, batch);

    const auto has_history = old.range.min < F(INFINITY);
    const Range<F> moved = advance(old.range, batch);
    const Observed<F, I> next = with_parameters<F, I>(
        o, eps, {select(has_history, moved.min, batch.min), select(has_history, moved.max, batch.max)});
    return {
        {select(no_values, old.range.min, next.range.min), select(no_values, old.range.max, next.range.max)},
        select(no_values, old.scale, next.scale),
        select(no_values, old.zero_point, next.zero_point)};
  }

 private:
  // Finite values can lie further apart than float32 can say.
  template <class F>
  static QK_INLINE F finite(F value) {
    return clamp(value, F(-FLT_MAX), F(FLT_MAX));
  }

  template <class F>
  static QK_INLINE Range<F> with_zero(Range<F> range) {
    range.include(F(0));
    return range;
  }

  template <class F>
  QK_INLINE Range<F> adjusted(const Options& o, Range<F> batch) const {
    const bool fixes_min = fixed.min == fixed.min, fixes_max = fixed.max == fixed.max;
    if (o.relu) batch = {at_least(batch.min, F(0)), at_least(batch.max, F(0))};
    if (o.clamps) {
      const F floor = o.clamp_min.single + 0.0f, ceiling = o.clamp_max.single + 0.0f;  // without -0
      batch = {clamp(batch.min, floor, ceiling), clamp(batch.max, floor, ceiling)};
    }
    if (update == Update::kBlend || fixes_min || fixes_max) batch = with_zero(batch);
    return {fixes_min ? F(fixed.min) : batch.min, fixes_max ? F(fixed.max) : batch.max};
  }

  template <class F>
  QK_INLINE Range<F> advance(Range<F> old, const Range<F>& batch) const {
    if (update == Update::kExtremes) return old.merge(batch), old;
    const auto average = [&](F before, F now) {
      return finite(update == Update::kAverage ? before + F(new_weight) * finite(now - before)
                                               : F(new_weight) * now + F(old_weight) * before);
    };
    return {average(old.min, batch.min), average(old.max, batch.max)};
  }

  template <class F, class I>
  QK_INLINE Observed<F, I> with_parameters(const Options& o, float eps, const Range<F>& range) const {
    const Range<F> span = with_zero(range);
    const float lowest = float(o.quant_min), highest = float(o.quant_max), steps = highest - lowest;
    if (symmetric) {
      const F reach = at_least(F(0) - span.min, span.max);
      return {range, at_least(finite(reach / F(steps / 2)), F(eps)), I(symmetric_zero_point)};
    }
    const F scale = at_least(finite(span.max - span.min) / F(steps), F(eps));
    const F zero_point = clamp(F(lowest) - nearest_even(span.min / scale), F(lowest), F(highest));
    return {range, scale, convert<int32_t>(zero_point)};
  }
};

// Each group's Observed, as four arrays, and its gain if x is folded.
struct ObserverState {
  float *min = nullptr, *max = nullptr, *scale = nullptr;
  int32_t* zero_point = nullptr;
  const float* gain = nullptr;

  QK_INLINE ObserverState from(int64_t group) const {
    return {min + group, max + group, scale + group, zero_point + group, gain ? gain + group : nullptr};
  }
};

}  // namespace qk
