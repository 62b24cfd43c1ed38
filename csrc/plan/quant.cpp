// quant, dequant, fake_quant and its gradients.

#include "core/quant.h"

#include "plan/arguments.h"
#include "plan/planner.h"

namespace qk::plan {
namespace {

void add_divisor(Planner& planner, Job& job, const View& scale, const RoundingArguments& rounding) {
  rounding.copy_to(job.options, planner);
  planner.parameter("scale", &scale, dtypes::kFloats);
  planner.expect_scale("scale", scale,
                       job.streams.in_dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32,
                       rounding.divide ? ScaleUse::kDivisor : ScaleUse::kInverted);
}

// The float type that a call names, itself or by the dtype of its codes. Null means integers.
const FloatType* choose_floats(const Checks& checks, Job& job, Name element, std::optional<DType> codes,
                               const View* zero_point) {
  const auto is_meant = [&](const FloatType& type) {
    return element ? type.name == *element : is_float8(type.storage) && type.storage == codes;
  };
  const FloatType* type = std::ranges::find_if(kFloatTypes, is_meant);
  if (type == std::end(kFloatTypes)) {
    if (element)
      checks.refuse("element is '", *element, "', but must be one of e4m3, e5m2, e2m3, e3m2, e2m1");
    return nullptr;
  }
  if (codes && codes != type->storage && codes != DType::kUInt8) {
    checks.refuse("the codes are ", *codes, ", but those of ", type->name, " are ", type->storage);
  }
  if (zero_point) checks.refuse("zero_point is given, but ", type->name, " has none");
  job.options.is_float = true;
  job.options.minifloat = *type;
  return type;
}

void expect_float_options(const Checks& checks, const Job& job, const FloatType& type, bool has_bounds) {
  checks.expect_dtype("with float elements, the dtype of x", job.streams.in_dtype, dtypes::kFloatsWithCodes);
  if (has_bounds)
    checks.refuse("quant_min or quant_max is given, but ", type.name, " always has its whole range");
  if (job.options.rounding != Rounding::kHalfEven) {
    checks.refuse("rounding is ", name_of(job.options.rounding, kRoundings), ", but ", type.name,
                  " takes only half_even");
  }
}

void expect_mask(const Planner& planner, std::string_view name, const View& mask, const View& of) {
  const int64_t words[] = {ceil_div(of.size(), kMaskBits)};
  planner.expect_like(name, mask, "a bit for each element", DType::kInt32, words, of.device);
  if (!mask.dense()) planner.refuse(name, " must be contiguous");
}

void expect_dense(const Checks& checks, Sizes sizes, Sizes strides) {
  if (strides.size() != sizes.size() || !View{.sizes = sizes, .strides = strides}.dense()) {
    checks.refuse("strides are ", strides, ", but must be those of a dense tensor of shape ", sizes);
  }
}

}  // namespace

void ActivationArguments::copy_to(Options& options, const Checks& checks) const {
  options.relu = relu;
  options.clamps = clamp_min || clamp_max;
  if (!options.clamps) return;
  if (relu) checks.refuse("relu and a clamp are both given, but only one may be");
  for (const auto& [name, bound] : {std::pair{"clamp_min", clamp_min}, std::pair{"clamp_max", clamp_max}}) {
    if (bound && !(std::abs(*bound) <= FLT_MAX)) {
      checks.refuse(name, " is ", Exactly{*bound}, ", but must be finite in float32");
    }
  }
  options.clamp_min = Constant(clamp_min.value_or(-INFINITY));
  options.clamp_max = Constant(clamp_max.value_or(INFINITY));
  if (options.clamp_min.wide > options.clamp_max.wide) {
    checks.refuse("clamp_min is ", Exactly{*clamp_min}, ", but must not exceed clamp_max, which is ",
                  Exactly{*clamp_max});
  }
}

Job make_job(const QuantArguments& a) {
  Job job;
  Planner planner(job, Op::kQuant, "quant", a.x, dtypes::kFloats, a.axis, a.block_size);
  const FloatType* floats = choose_floats(planner, job, a.element, a.dtype, a.zero_point);
  if (floats) {
    job.set_result_dtype(a.dtype.value_or(floats->storage));
  } else {
    planner.output(a.dtype, dtypes::kQuantized);
    planner.range(a.quant_min, a.quant_max);
  }
  add_divisor(planner, job, a.scale, a);
  if (floats) expect_float_options(planner, job, *floats, a.quant_min || a.quant_max);
  planner.parameter("zero_point", a.zero_point, dtypes::kIntegers);
  planner.zero_point_width("zero_point", a.zero_point, kNarrow);
  planner.finish();
  return job;
}

Job make_job(const DequantArguments& a) {
  Job job;
  Planner planner(job, Op::kDequant, "dequant", a.x, dtypes::kCodes, a.axis, a.block_size);
  const bool floats = choose_floats(planner, job, a.element, a.x.dtype, a.zero_point);
  planner.output(a.dtype, floats ? DTypes(dtypes::kFloatsWithCodes) : dtypes::kFloats);
  planner.parameter("scale", &a.scale, dtypes::kFloats);
  planner.parameter("zero_point", a.zero_point, dtypes::kIntegers);
  planner.zero_point_width("zero_point", a.zero_point, a.x.dtype == DType::kInt32 ? 0 : kNarrow);
  planner.finish();
  return job;
}

Job make_job(const FakeQuantArguments& a) { return make_job(GatedFakeQuantArguments{a}); }

Job make_job(const GatedFakeQuantArguments& a) {
  Job job;
  Planner planner(job, Op::kFakeQuant, "fake_quant", a.x, dtypes::kFloats, a.axis, a.block_size);
  planner.range_within(a.quant_min, a.quant_max, -kFakeQuantLimit, kFakeQuantLimit, "fake_quant");
  add_divisor(planner, job, a.scale, a);
  if (const FloatType* floats = choose_floats(planner, job, a.element, {}, a.zero_point)) {
    const FakeQuantArguments defaults{};
    expect_float_options(planner, job, *floats,
                         a.quant_min != defaults.quant_min || a.quant_max != defaults.quant_max);
  }
  planner.parameter("zero_point", a.zero_point, dtypes::kNumbers);
  planner.expect_within("zero_point", a.zero_point, -kFakeQuantLimit, kFakeQuantLimit);
  a.ActivationArguments::copy_to(job.options, planner);
  planner.gate(a.enabled);
  planner.finish();
  return job;
}

Job make_job(const DecodeArguments& a) {
  constexpr DType kBytes[] = {DType::kUInt8};
  Job job;
  Planner planner(job, Op::kDecode, "decode", a.x, kBytes, a.axis, a.block_size);
  if (!a.x.dense()) planner.refuse("the codes have strides ", a.x.strides, ", but must be dense");
  expect_mask(planner, "has_code", a.has_code, a.x);
  planner.output(a.dtype, dtypes::kFloatsWithCodes);
  planner.range_within(a.quant_min, a.quant_min, -kFakeQuantLimit, kFakeQuantLimit, "fake_quant");
  planner.parameter("scale", &a.scale, dtypes::kFloats);
  planner.parameter("zero_point", a.zero_point, dtypes::kIntegers);
  planner.expect_within("zero_point", a.zero_point, -kFakeQuantLimit, kFakeQuantLimit);
  planner.finish();
  return job;
}

Job make_job(const StraightThroughArguments& arguments) {
  const auto& [grad, mask, strides] = arguments;
  Job job;
  Planner planner(job, Op::kStraightThrough, "fake_quant (backward)", grad, dtypes::kFloats);
  expect_mask(planner, "mask", mask, grad);
  expect_dense(planner, grad.sizes, strides);
  // Only bits are moved, so the 16- and 32-bit floats go as integers.
  const int bytes = size_of(grad.dtype);
  job.streams.in_dtype = job.streams.out_dtype = bytes == 2   ? DType::kInt16
                                                 : bytes == 4 ? DType::kInt32
                                                              : grad.dtype;
  planner.finish();
  return job;
}

Job make_job(const LsqArguments& a) {
  Job job = make_job(static_cast<const GatedFakeQuantArguments&>(a));
  Checks("fake_quant (backward)").expect_like("the gradient", a.grad, "x", a.x.dtype, a.x.sizes, a.x.device);
  if (a.element) Checks("fake_quant (backward)").refuse("the scale of a float element cannot be learned");
  job.op = Op::kLsq;
  return job;
}

Job make_job(const FoldGradientsArguments& arguments) {
  constexpr DType kSingle[] = {DType::kFloat32};
  const auto& [grad, mask, strides, weight, gain] = arguments;
  Job job;
  Planner planner(job, Op::kFoldGradients, "fold (backward)", grad, kSingle);
  if (grad.rank() == 0 || job.size == 0)
    planner.refuse("grad has shape ", grad.sizes, ", but must have rows");
  job.rows = {grad.sizes[0], job.size / grad.sizes[0], static_cast<const float*>(gain.data)};
  if (mask) expect_mask(planner, "mask", *mask, grad);
  expect_dense(planner, grad.sizes, strides);
  if (job.rows.count > 1 && strides[0] != job.rows.length) {
    planner.refuse("strides are ", strides, ", but the first dimension must be the outermost");
  }
  planner.expect_like("weight", weight, "grad", grad.dtype, grad.sizes, grad.device);
  planner.expect_like("gain", gain, "a value for each row", grad.dtype, grad.sizes.first(1), grad.device);
  if (!gain.dense()) planner.refuse("gain must be contiguous");
  planner.finish();
  return job;
}

}  // namespace qk::plan
