// The forms of fake_quant that spare a training step memory: with codes, back from them, and with a fold.
#pragma once

#include "core/quant.h"

namespace qk {

inline constexpr int kMostCodes = 256;

template <class F, class Mask, class I>
struct Encoded : Flagged<F, Mask> {
  I code;
  Mask has_code;
};

// fake_quant, and all that Decode needs to give its result again: the code, counted from the lowest so that
// it fits a byte. A grid may use all 256, so a flag marks what has none: NaN, and anything in a bypass.
template <class Element>
class FakeQuantWithCodes : public FakeQuant<Element> {
 public:
  using FakeQuant<Element>::FakeQuant;

  template <class F>
  QK_INLINE auto operator()(F x, const auto& p) const {
    const auto encoded = [&](auto y, F steps) {
      const auto code = this->element_.ordinal(steps, p.zero_point);
      return Encoded<F, decltype(y.inside), std::decay_t<decltype(code)>>{y, code, steps == steps};
    };
    if (this->bypass_) return encoded(FakeQuant<Element>::operator()(x, p), F(NAN));
    const auto steps = this->steps(x, p);
    return encoded(flagged(steps.value * p.scale, steps.inside), steps.value);
  }
};

// FakeQuantWithCodes' result, from its codes.
template <class Element>
class Decode : public Dequant<Element, int32_t> {
  using Base = Dequant<Element, int32_t>;
  using Real = typename Element::Real;

 public:
  QK_INLINE explicit Decode(const Options& o) : Base(o), lowest_(o.quant_min) {}

  QK_INLINE auto prepare(Real scale, int32_t zero_point) const {
    return Base::prepare(scale, zero_point - lowest_);
  }

  QK_INLINE auto operator()(auto code, auto has_code, const auto& p) const {
    const auto y = Base::operator()(code, p);
    return select(has_code, y, decltype(y)(Real(NAN)));
  }

 private:
  int32_t lowest_;
};

// A weight w, rounded as it will be once a batch norm's gain g is folded into it: fake_quant(w * g).
//
// Unfolding divides that by g again, for a batch norm that still runs. A channel with no gain then keeps its
// float weight, since with a zero one the gain would get no gradient.
template <class Element>
class FoldedFakeQuant : FakeQuant<Element> {
  using Base = FakeQuant<Element>;

 public:
  using typename Base::In;
  using typename Base::Real;

  template <template <class> class V>
  struct Params : Base::template Params<V> {
    V<Real> gain;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    Base::each_field(visit, p...);
    visit(p.gain...);
  }

  QK_INLINE explicit FoldedFakeQuant(const Options& o) : Base(o), unfold_(o.unfold) {}

  QK_INLINE Params<Scalar> prepare(Real scale, int32_t zero_point, Real gain) const {
    return {Base::prepare(scale, zero_point), gain};
  }

  template <class F>
  QK_INLINE auto operator()(F w, const auto& p) const {
    const auto y = Base::operator()(w * p.gain, p);
    if (!unfold_) return y;
    const auto silent = p.gain == Real(0);
    return flagged(select(silent, w, y.value / p.gain), decltype(y.inside)(y.inside | silent));
  }

 private:
  bool unfold_;
};

// The gradients of fake_quant(w * g), for a row of weights w that share a gain g. With d the incoming
// gradient where the mask lets it pass, and 0 elsewhere:
//   for w   d * g
//   for g   the row's sum of d * w
// A product of two floats is exact in a double, so only the additions round. Their order is fixed, which
// gives every back end the same bits: element i of the row goes to running sum i % kSums, and the upper half
// of the sums is then added to the lower half until one is left.
struct FoldGradients {
  static constexpr int kSums = 32;

  float gain;

  // Returns w's gradient, and adds to `sum` its share of the gain's.
  template <class F>
  QK_INLINE F operator()(F grad, auto inside, F w, auto& sum) const {
    const F d = select(inside, grad, F(0.0f));
    sum = sum + convert<double>(d) * convert<double>(w);
    return d * gain;
  }
};

}  // namespace qk
