// quant, dequant, fake_quant and fake_quant's gradients.
//
// Every formula in core/ has this shape:
//   In            the element type that its inputs are loaded as
//   Params<V>     what it needs per element, as V<T> fields; each_field visits them in step
//   prepare(...)  Params from the op's parameters, once for the elements that share them
//   operator()    the arithmetic, over any lane type
#pragma once

#include "core/level.h"

namespace qk {

// t = x / s, as one division or as a product with the rounded reciprocal.
struct Divider {
  bool divide;

  template <class Real>
  QK_INLINE Real factor(Real scale) const {
    return divide ? scale : Real(1) / scale;
  }
  template <class F>
  QK_INLINE F operator()(F x, F factor) const {
    return divide ? x / factor : x * factor;
  }
};

// clamp(R(t) + zero_point). A wide call forms the sum in double: one that must be rounded there lies beyond
// the bounds before and after.
template <class Real, bool kWide>
class Quant {
 public:
  using In = Real;

  template <template <class> class V>
  struct Params {
    V<Real> factor;
    V<int32_t> zero_point;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.factor...);
    visit(p.zero_point...);
  }

  QK_INLINE explicit Quant(const Options& o) : divider_{o.divide}, options_(o) {}

  QK_INLINE Params<Scalar> prepare(Real scale, int32_t zero_point) const {
    return {divider_.factor(scale), kWide ? zero_point : less_bias(zero_point)};
  }

  template <class F>
  QK_INLINE auto operator()(F x, const auto& p) const {
    F t = divider_(x, p.factor);
    t = select(t == t, t, F(Real(0)));
    if constexpr (kWide) {
      const auto level = convert<double>(round(t, options_.rounding)) + convert<double>(p.zero_point);
      return convert<int32_t>(clamp(level, double(options_.quant_min), double(options_.quant_max)));
    } else {
      return unclamped(add_rounded(t, options_.rounding, p.zero_point), options_);
    }
  }

 private:
  Divider divider_;
  Options options_;
};

// (x - zero_point) * s, the difference formed in `Difference`: int32 where it fits, else double.
template <class Real, class Difference>
class Dequant {
 public:
  using In = int32_t;

  template <template <class> class V>
  struct Params {
    V<Real> scale;
    V<Difference> zero_point;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.scale...);
    visit(p.zero_point...);
  }

  QK_INLINE explicit Dequant(const Options&) {}

  QK_INLINE Params<Scalar> prepare(Real scale, int32_t zero_point) const {
    return {scale, Difference(zero_point)};
  }

  QK_INLINE auto operator()(auto x, const auto& p) const {
    return convert<Real>(convert<Difference>(x) - p.zero_point) * p.scale;
  }
};

// fake_quant's bounds and zero points lie within +-kFakeQuantLimit, so all that matters is exact in float32.
inline constexpr int32_t kFakeQuantLimit = 1 << 23;

// dequant(quant(x)). Going through the level, and not clamping R(t) itself, turns -0 into the +0 that an
// integer would give.
template <class Real>
class FakeQuant {
 public:
  using In = Real;

  template <template <class> class V>
  struct Params {
    V<Real> factor, scale, zero_point;
  };
  static QK_INLINE void each_field(auto visit, auto&... p) {
    visit(p.factor...);
    visit(p.scale...);
    visit(p.zero_point...);
  }

  QK_INLINE explicit FakeQuant(const Options& o)
      : divider_{o.divide},
        bypass_(o.bypass),
        relu_(o.relu),
        rounding_(o.rounding),
        lowest_(o.quant_min),
        highest_(o.quant_max) {}

  QK_INLINE Params<Scalar> prepare(Real scale, int32_t zero_point) const {
    return {divider_.factor(scale), scale, Real(zero_point)};
  }

  template <class F>
  QK_INLINE auto operator()(F x, const auto& p) const {
    if (bypass_) return flagged(relu_ ? rectify(x) + Real(0) : x, passes(x));  // the sum makes -0 into +0
    const auto steps = count_steps(divider_(rectify(x), p.factor), p);
    return flagged(steps.value * p.scale, passes(x, steps.inside));
  }

 protected:
  template <class F>
  QK_INLINE F rectify(F x) const {
    return relu_ ? at_least(x, F(Real(0))) : x;
  }

  // Where x's gradient gets through both the clamp and the ReLU.
  template <class F, class Mask>
  QK_INLINE Mask passes(F x, Mask inside) const {
    return relu_ ? Mask(inside & (x > Real(0))) : inside;
  }
  template <class F>
  QK_INLINE auto passes(F x) const {
    return passes(x, F(Real(0)) == Real(0));
  }

  // How many steps of the scale the clamped result lies from zero.
  template <class F>
  QK_INLINE auto count_steps(F t, const auto& p) const {
    const F level = round(t, rounding_) + p.zero_point;
    const F clamped = clamp(level, lowest_, highest_);
    return flagged(clamped - p.zero_point, clamped == level);
  }

  Divider divider_;
  bool bypass_;

 private:
  bool relu_;
  Rounding rounding_;
  Real lowest_, highest_;
};

// The gradient for x alone, from the saved mask. It only moves bits, so `Bits` may be any type of the width.
template <class Bits>
struct StraightThrough {
  using In = Bits;

  template <template <class> class V>
  struct Params {};
  static QK_INLINE void each_field(auto, auto&...) {}

  QK_INLINE explicit StraightThrough(const Options&) {}

  QK_INLINE Params<Scalar> prepare() const { return {}; }

  template <class Lanes>
  QK_INLINE Lanes operator()(Lanes grad, auto inside, const auto&) const {
    return select(inside, grad, Lanes(Bits{0}));
  }
};

// One element's share of each gradient of fake_quant (Esser et al., "Learned Step Size Quantization").
template <class F>
struct Gradients {
  F x, scale, zero_point;
};

// With y = steps * s, and rounding taken as the identity:
//   inside the range   dy/dx = 1   dy/ds = steps - t   dy/dz = 0
//   outside            dy/dx = 0   dy/ds = steps       dy/dz = -s
template <class Real>
class Lsq : public FakeQuant<Real> {
 public:
  using FakeQuant<Real>::FakeQuant;

  template <class F>
  QK_INLINE Gradients<F> operator()(F x, F grad, const auto& p) const {
    const F zero = Real(0);
    if (this->bypass_) return {select(this->passes(x), grad, zero), zero, zero};
    const F t = this->divider_(this->rectify(x), p.factor);
    const auto steps = this->count_steps(t, p);
    return {select(this->passes(x, steps.inside), grad, zero),
            grad * (steps.value - select(steps.inside, t, zero)),
            select(steps.inside, zero, zero - grad * p.scale)};
  }
};

}  // namespace qk
