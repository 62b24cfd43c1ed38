// requant and requant_fixed.

#include <vector>

#include "plan/arguments.h"
#include "plan/planner.h"
#include "plan/values.h"

namespace qk::plan {
namespace {

void set_output(Planner& planner, Job& job, const RescaleArguments& a) {
  planner.output(a.dtype, dtypes::kQuantized);
  planner.range(a.quant_min, a.quant_max);
  if (a.clamp) {
    if (a.overflow) {
      planner.refuse("overflow is '", *a.overflow,
                     "', but nothing overflows with clamp=True; pass clamp=False");
    }
    return;
  }
  if (a.quant_min || a.quant_max) {
    planner.refuse("quant_min and quant_max are bounds to clamp to, so they need clamp=True");
  }
  job.options.overflow = planner.parse("overflow", a.overflow.value_or("wrap"), kOverflows);
  job.wide = true;
}

bool known_within(const View& param, DType precision, double lowest, double highest) {
  return param.readable() && !find_outside(param, precision, lowest, highest);
}

// To stay cheap, this looks only at the usual case of one output scale. The bound leaves a margin below 1/8
// for the arithmetics' own roundings, which are small where the scales are normal float32 numbers.
bool known_small_ratio(const View& input_scale, const View& output_scale) {
  if (!output_scale.readable() || output_scale.size() != 1) return false;
  const double divisor = read_parameter<double>(output_scale.data, output_scale.dtype, 0);
  return divisor > 0x1p-60 && divisor < 0x1p60 &&
         known_within(input_scale, DType::kFloat32, 0, 0.12 * divisor);
}

bool known_zero(const View* param) { return param == nullptr || known_within(*param, DType::kInt32, 0, 0); }

// The integer parameters, which follow the two that give the ratio.
void add_offsets(Planner& planner, Job& job, const RescaleArguments& a) {
  static constexpr DType kBias[] = {DType::kInt32};
  planner.parameter("input_zero_point", a.input_zero_point, dtypes::kIntegers);
  planner.parameter("output_zero_point", a.output_zero_point, dtypes::kIntegers);
  planner.parameter("bias", a.bias, kBias);
  planner.expect_within("input_zero_point", a.input_zero_point, INT32_MIN, INT32_MAX);
  planner.zero_point_width("output_zero_point", a.output_zero_point, kNarrow);
  job.options.no_offset = known_zero(a.input_zero_point) && known_zero(a.bias);
}

// Says whether the output has one narrow zero point that the host knows, and puts it in the options.
bool share_zero_point(Job& job) {
  const Parameter& zero_point = job.params[3];
  if (zero_point.dtype != DType::kNone || std::abs(zero_point.constant) > kNarrow) return false;
  job.options.output_zero_point = zero_point.value<int32_t>();
  return true;
}

// The values of a parameter that varies along one dimension at most.
template <class Real>
std::vector<Real> values_of(const View& param) {
  int64_t stride = 0;
  for (int d = 0; d < param.rank(); ++d) stride += param.sizes[d] > 1 ? param.strides[d] : 0;
  std::vector<Real> values(param.size());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = read_parameter<Real>(param.data, param.dtype, i * stride);
  }
  return values;
}

template <class Real>
void expect_finite_ratio(const Planner& planner, const View& input_scale, const View& output_scale,
                         DType precision) {
  if (!input_scale.readable() || !output_scale.readable()) return;
  if (known_within(input_scale, DType::kFloat32, 0, 0x1p60) &&
      known_within(output_scale, DType::kFloat32, 0x1p-60, INFINITY)) {
    return;
  }
  // Scales along one axis meet in pairs. Otherwise each meets every other, and the extremes decide.
  std::vector<Real> inputs = values_of<Real>(input_scale), outputs = values_of<Real>(output_scale);
  if (inputs.empty() || outputs.empty()) return;
  if (!planner.granularity().vary_together(0, 1)) {
    inputs = {std::ranges::max(inputs)};
    outputs = {std::ranges::min(outputs)};
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (std::isfinite(inputs[i] / outputs[i])) continue;
    planner.refuse("input_scale / output_scale is ", Exactly{inputs[i]}, " / ", Exactly{outputs[i]},
                   ", but the ratio must be finite in ", precision);
  }
}

}  // namespace

Job make_job(const RequantArguments& a) {
  const View &input_scale = a.input_scale, &output_scale = a.output_scale;
  using enum Arithmetic;
  Job job;
  Planner planner(job, Op::kRequant, "requant", a.x, dtypes::kQuantized, a.axis);
  job.options.rounding = planner.parse("rounding", a.rounding, kRoundings);
  const Arithmetic kind = job.options.arithmetic = planner.parse("arithmetic", a.arithmetic, kArithmetics);
  set_output(planner, job, a);

  const bool float64 = kind == kFloat64 || kind == kFixed || kind == kFixedDouble;
  const DType precision = float64 ? DType::kFloat64 : DType::kFloat32;
  planner.parameter("input_scale", &input_scale, dtypes::kFloats);
  planner.parameter("output_scale", &output_scale, dtypes::kFloats);
  planner.expect_scale("input_scale", input_scale, precision, ScaleUse::kFactor);
  planner.expect_scale("output_scale", output_scale, precision, ScaleUse::kDivisor);
  add_offsets(planner, job, a);
  job.options.small_ratio = share_zero_point(job) && known_small_ratio(input_scale, output_scale);
  planner.finish();
  if (kind != kQdq && kind != kMlir && !job.options.small_ratio) {
    (float64 ? expect_finite_ratio<double> : expect_finite_ratio<float>)(planner, input_scale, output_scale,
                                                                         precision);
  }
  return job;
}

// The job takes its parameters' values with it, since each is one element that the host can read.
Job make_job(const RequantScalarArguments& a) {
  const int64_t zero_points[] = {a.input_zero_point.value_or(0), a.output_zero_point.value_or(0)};
  const View input_zero_point{&zero_points[0], DType::kInt64},
      output_zero_point{&zero_points[1], DType::kInt64};
  RequantArguments tensors = a;
  tensors.input_scale = {&a.input_scale, DType::kFloat64};
  tensors.output_scale = {&a.output_scale, DType::kFloat64};
  tensors.input_zero_point = &input_zero_point;
  tensors.output_zero_point = &output_zero_point;
  return make_job(tensors);
}

Job make_job(const RequantFixedArguments& a) {
  Job job;
  Planner planner(job, Op::kRequant, "requant_fixed", a.x, dtypes::kQuantized, a.axis);
  job.options.presplit = true;
  job.options.arithmetic = a.double_round ? Arithmetic::kFixedDouble : Arithmetic::kFixed;
  job.options.rounding =
      planner.parse("rounding", a.rounding.value_or(a.double_round ? "half_away" : "half_up"), kRoundings);
  set_output(planner, job, a);

  planner.parameter("multiplier", &a.multiplier, dtypes::kIntegers);
  planner.parameter("shift", &a.shift, dtypes::kIntegers);
  planner.expect_within("multiplier", &a.multiplier, 0, INT32_MAX);
  planner.expect_within("shift", &a.shift, 0, 62);
  add_offsets(planner, job, a);
  job.options.small_ratio = share_zero_point(job) && known_within(a.shift, DType::kInt32, 34, 62);
  planner.finish();
  return job;
}

}  // namespace qk::plan
