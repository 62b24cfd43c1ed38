// quant, dequant, fake_quant and its gradients.

#include "core/quant.h"

#include "plan/ops.h"
#include "plan/planner.h"

namespace qk::plan {
namespace {

void add_divisor(Planner& planner, Job& job, const View& scale, std::string_view rounding, bool divide) {
  job.options.rounding = planner.parse("rounding", rounding, kRoundings);
  job.options.divide = divide;
  planner.parameter("scale", &scale, dtypes::kFloats);
  planner.expect_scale("scale", scale,
                       job.streams.in_dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32,
                       divide ? ScaleUse::kDivisor : ScaleUse::kInverted);
}

}  // namespace

Job quant(const View& x, const View& scale, const View* zero_point, Int axis, std::optional<Sizes> block_size,
          std::optional<DType> dtype, Int quant_min, Int quant_max, std::string_view rounding, bool divide) {
  Job job;
  Planner planner(job, Op::kQuant, "quant", x, dtypes::kFloats, axis, block_size);
  planner.output(dtype, dtypes::kQuantized);
  planner.range(quant_min, quant_max);
  add_divisor(planner, job, scale, rounding, divide);
  planner.parameter("zero_point", zero_point, dtypes::kIntegers);
  planner.zero_point_width("zero_point", zero_point, kNarrow);
  planner.finish();
  return job;
}

Job dequant(const View& x, const View& scale, const View* zero_point, Int axis,
            std::optional<Sizes> block_size, std::optional<DType> dtype) {
  Job job;
  Planner planner(job, Op::kDequant, "dequant", x, dtypes::kQuantized, axis, block_size);
  planner.output(dtype, dtypes::kFloats);
  planner.parameter("scale", &scale, dtypes::kFloats);
  planner.parameter("zero_point", zero_point, dtypes::kIntegers);
  planner.zero_point_width("zero_point", zero_point, x.dtype == DType::kInt32 ? 0 : kNarrow);
  planner.finish();
  return job;
}

Job fake_quant(const View& x, const View& scale, const View* zero_point, int64_t quant_min, int64_t quant_max,
               Int axis, std::optional<Sizes> block_size, std::string_view rounding, bool divide) {
  return gated_fake_quant(x, scale, zero_point, quant_min, quant_max, axis, block_size, rounding, divide,
                          nullptr, false);
}

Job gated_fake_quant(const View& x, const View& scale, const View* zero_point, int64_t quant_min,
                     int64_t quant_max, Int axis, std::optional<Sizes> block_size, std::string_view rounding,
                     bool divide, const View* enabled, bool relu) {
  Job job;
  Planner planner(job, Op::kFakeQuant, "fake_quant", x, dtypes::kFloats, axis, block_size);
  planner.range_within(quant_min, quant_max, -kFakeQuantLimit, kFakeQuantLimit, "fake_quant");
  add_divisor(planner, job, scale, rounding, divide);
  planner.parameter("zero_point", zero_point, dtypes::kNumbers);
  planner.expect_within("zero_point", zero_point, -kFakeQuantLimit, kFakeQuantLimit);
  job.options.relu = relu;
  if (const Parameter gate = planner.flag("enabled", enabled); gate.dtype == DType::kNone) {
    job.options.bypass = !gate.is_set();
  } else {
    job.gate = gate;
  }
  planner.finish();
  return job;
}

Job straight_through(const View& grad, const View& mask, Sizes strides) {
  Job job;
  Planner planner(job, Op::kStraightThrough, "fake_quant (backward)", grad, dtypes::kFloats);
  const int64_t words[] = {ceil_div(job.size, kMaskBits)};
  planner.expect_like("mask", mask, "the gradient's mask", DType::kInt32, words, grad.device);
  if (!mask.dense()) planner.refuse("mask must be contiguous");
  View saved = grad;
  saved.strides = strides;
  if (strides.size() != grad.sizes.size() || !saved.dense()) {
    planner.refuse("strides are ", strides, ", but must be those of a dense tensor of shape ", grad.sizes);
  }
  // Only bits are moved, so the 16- and 32-bit floats go as integers.
  const int bytes = size_of(grad.dtype);
  job.streams.in_dtype = job.streams.out_dtype = bytes == 2   ? DType::kInt16
                                                 : bytes == 4 ? DType::kInt32
                                                              : grad.dtype;
  planner.finish();
  return job;
}

Job lsq(const View& grad, const View& x, const View& scale, const View* zero_point, int64_t quant_min,
        int64_t quant_max, Int axis, std::optional<Sizes> block_size, std::string_view rounding, bool divide,
        const View* enabled, bool relu) {
  Job job = gated_fake_quant(x, scale, zero_point, quant_min, quant_max, axis, block_size, rounding, divide,
                             enabled, relu);
  Checks("fake_quant (backward)").expect_like("the gradient", grad, "x", x.dtype, x.sizes, x.device);
  job.op = Op::kLsq;
  return job;
}

}  // namespace qk::plan
