// quant, dequant, fake_quant and fake_quant's gradients.
//
// Every formula in core/ has this shape:
//   In            the type that its inputs are loaded as
//   Params<V>     what it needs per element, as V<T> fields; each_field visits them in step
//   prepare(...)  Params from the op's parameters, once for the elements that share them
//   operator()    the arithmetic, over any lane type
#pragma once

#include "core/element.h"

namespace qk {

// t = x / s, as one division or as a product with the rounded reciprocal. The product rounds twice, which can
// move a t near a tie across it: with s = 0.3f, 2.25 / s is 7.4999995, but 2.25 * (1 / s) is 7.5.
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

  // For a t that only `element` will see. A GPU takes several times as long to divide a zero, and a ReLU
  // leaves many. Adding s / 2^30 changes no x from s / 4 up, and all below that round to 0 either way.
  template <class F, class Element>
  QK_INLINE F operator()(F x, F factor, [[maybe_unused]] const Element& element) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800  // older ones have no register to spare
    if constexpr (std::is_same_v<Element, Integers<float>>) {
      if (divide && element.is_half_even()) x += factor * 0x1p-30f;
    }
#endif
    return (*this)(x, factor);
  }
};

// The code of x / s.
template <class Element, bool kWide>
class Quant {
  using Real = typename Element::Real;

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

  QK_INLINE explicit Quant(const Options& o) : divider_{o.divide}, element_(o) {}

  QK_INLINE Params<Scalar> prepare(Real scale, int32_t zero_point) const {
    return {divider_.factor(scale), Element::template prepare<kWide>(zero_point)};
  }

  template <class F>
  QK_INLINE auto operator()(F x, const auto& p) const {
    return element_.template encode<kWide>(divider_(x, p.factor, element_), p.zero_point);
  }

 private:
  Divider divider_;
  Element element_;
};

// (x - zero_point) * s, the difference formed in `Difference`: int32 where it fits, else double.
template <class Element, class Difference>
class Dequant {
  using Real = typename Element::Real;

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

  QK_INLINE explicit Dequant(const Options& o) : element_(o) {}

  QK_INLINE Params<Scalar> prepare(Real scale, int32_t zero_point) const {
    return {scale, Difference(zero_point)};
  }

  QK_INLINE auto operator()(auto x, const auto& p) const {
    return element_.decode(x, p.zero_point) * p.scale;
  }

 private:
  Element element_;
};

// fake_quant's bounds and zero points lie within +-kFakeQuantLimit, so all that matters is exact in float32.
inline constexpr int32_t kFakeQuantLimit = 1 << 23;

// dequant(quant(x)), flagged where x's gradient gets through.
template <class Element>
class FakeQuant {
 public:
  using Real = typename Element::Real;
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
        element_(o),
        bypass_(o.bypass),
        relu_(o.relu),
        clamps_(o.clamps),
        floor_(o.clamp_min.as<Real>()),
        ceiling_(o.clamp_max.as<Real>()) {}

  QK_INLINE Params<Scalar> prepare(Real scale, int32_t zero_point) const {
    return {divider_.factor(scale), scale, Real(zero_point)};
  }

  template <class F>
  QK_INLINE auto operator()(F x, const auto& p) const {
    // The sum makes -0 into +0.
    if (bypass_) return flagged(relu_ || clamps_ ? activate(x) + Real(0) : x, passes(x));
    const auto rounded = steps(x, p);
    return flagged(rounded.value * p.scale, rounded.inside);
  }

 protected:
  // The result in steps of the scale.
  template <class F>
  QK_INLINE auto steps(F x, const auto& p) const {
    const auto rounded = element_.round_trip(divider_(activate(x), p.factor, element_), p.zero_point);
    return flagged(rounded.value, passes(x, rounded.inside));
  }

  template <class F>
  QK_INLINE F activate(F x) const {
    if (clamps_) return without_negative_zero(clamp(x, F(floor_), F(ceiling_)));
    return relu_ ? without_negative_zero(at_least(x, F(Real(0)))) : x;
  }

  // Processors differ on the greater of -0 and +0. Only a float element would let that show.
  template <class F>
  static QK_INLINE F without_negative_zero(F x) {
    if constexpr (std::is_base_of_v<Minifloats, Element>) return x + Real(0);
    return x;
  }

  // Where x's gradient gets through both the range and the activation. As in torch's hardtanh, it stops at
  // the bounds themselves.
  template <class F, class Mask>
  QK_INLINE Mask passes(F x, Mask inside) const {
    if (clamps_) return Mask(inside & (x > floor_) & (x < ceiling_));
    return relu_ ? Mask(inside & (x > Real(0))) : inside;
  }
  template <class F>
  QK_INLINE auto passes(F x) const {
    return passes(x, F(Real(0)) == Real(0));
  }

  Divider divider_;
  Element element_;
  bool bypass_;

 private:
  bool relu_, clamps_;
  Real floor_, ceiling_;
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
template <class Element>
class Lsq : public FakeQuant<Element> {
 public:
  using FakeQuant<Element>::FakeQuant;

  template <class F>
  QK_INLINE Gradients<F> operator()(F x, F grad, const auto& p) const {
    const F zero = Lane<F>(0);
    if (this->bypass_) return {select(this->passes(x), grad, zero), zero, zero};
    const F t = this->divider_(this->activate(x), p.factor);
    const auto steps = this->element_.round_trip(t, p.zero_point);
    return {select(this->passes(x, steps.inside), grad, zero),
            grad * (steps.value - select(steps.inside, t, zero)),
            select(steps.inside, zero, zero - grad * p.scale)};
  }
};

}  // namespace qk
