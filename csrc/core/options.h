// What a formula needs to know that is the same for every element of a call.
#pragma once

#include "core/format.h"
#include "core/minifloat.h"
#include "core/rounding.h"

namespace qk {

enum class Arithmetic : uint8_t { kFloat32, kFloat64, kFixed, kFixedDouble, kQdq, kMlir, kAscend };

enum class Overflow : uint8_t { kClamp, kWrap, kRaise };

// A number in both precisions, so that a GPU can read either from constant memory, and spare a register.
struct Constant {
  Constant() = default;
  explicit Constant(double value) : wide(value), single(static_cast<float>(value)) {}

  template <class Real>
  QK_INLINE Real as() const {
    return sizeof(Real) == sizeof(float) ? single : Real(wide);
  }

  double wide = 0;
  float single = 0;
};

struct Options {
  Rounding rounding = Rounding::kHalfEven;
  Arithmetic arithmetic = Arithmetic::kFloat32;
  Overflow overflow = Overflow::kClamp;
  bool divide = false;    // x / s, not x * (1 / s)
  bool relu = false;      // fake_quant and observe see max(x, 0)
  bool clamps = false;    // or else x, clamped to [clamp_min, clamp_max]
  bool folds = false;     // or else x times a gain, which is their third parameter
  bool unfold = false;    // and fake_quant divides its result by that gain
  bool bypass = false;    // fake_quant is switched off; see Job::gate
  bool presplit = false;  // requant is given a multiplier and a shift, not two scales
  // What the host has seen of requant's parameters. Each lets the formula skip a guard.
  bool no_offset = false;  // the bias and the input zero point are 0
  // As in nearly every layer, the ratio is below 1/8 and the output has one narrow zero point, which is this.
  bool small_ratio = false;
  int32_t output_zero_point = 0;
  int32_t quant_min = 0;
  int32_t quant_max = 0;
  Constant clamp_min, clamp_max;
  bool is_float = false;  // the elements are `minifloat`s, and not the integers from quant_min to quant_max
  Minifloat minifloat;
  FormatOptions format;
};

// A call is "narrow" if its zero points and bounds lie within +-kNarrow, as all of 8 and 16 bits do. Most
// formulas have a cheaper form for these.
inline constexpr int32_t kNarrow = 1 << 20;

}  // namespace qk
