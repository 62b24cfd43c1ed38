// The ops' native kernels: plan the job, give it memory, and launch it.

#include "plan/ops.h"

#include <array>

#include "plan/result.h"
#include "torch/backend.h"
#include "torch/boxing.h"

namespace qk {
namespace {

using Int = std::optional<int64_t>;
using Float = std::optional<double>;
using Ints = std::vector<int64_t>;
using MaybeInts = std::optional<Ints>;
using MaybeDType = std::optional<DType>;
using MaybeString = std::optional<String>;

constexpr int64_t kBeyondCache = 16 << 20;  // bytes

// A tensor with the given strides: the original if it has them, else a copy.
class LaidOut {
 public:
  LaidOut(const Tensor& tensor, Sizes strides)
      : original_(tensor),
        copy_(tensor.view().has_layout(strides) ? Tensor() : tensor.copy_with_strides(strides)) {}

  const View& view() const { return copy_ ? copy_.view() : original_.view(); }

 private:
  const Tensor& original_;
  Tensor copy_;
};

Tensor mask_for(int64_t elements, const Tensor& x) {
  const int64_t words[] = {ceil_div(elements, kMaskBits)}, strides[] = {1};
  return x.empty(words, strides, DType::kInt32);
}

Tensor attach_mask(Job& job, const Tensor& x) {
  Tensor mask = mask_for(job.size, x);
  job.streams.mask = static_cast<uint32_t*>(mask.mutable_data());
  return mask;
}

void launch_into(Job& job, const Tensor& result, Device device, bool fresh) {
  job.streams.out = result.mutable_data();
  const int64_t bytes = job.size * size_of(job.streams.out_dtype);
  // New pages have just been zeroed through the cache, so there is nothing to gain by going around it.
  job.streams.past_cache =
      !fresh && bytes >= kBeyondCache && reinterpret_cast<uintptr_t>(job.streams.out) % 64 == 0;
  launch(job, device, fresh ? bytes : 0);
}

// A pass that writes only the mask, so that an overflow leaves the output untouched.
void check_overflow(Job job, const Tensor& x) {
  const DType dtype = std::exchange(job.streams.out_dtype, DType::kNone);
  Tensor mask = attach_mask(job, x);
  launch(job, x.view().device, 0);
  if (!x.view().on_host()) mask = mask.copy_to_host();
  job.streams.out_dtype = dtype;
  plan::expect_no_overflow(job, x.view(), static_cast<const uint32_t*>(mask.view().data));
}

// Runs the job on x. Returns the result, unless it went to `out`. `others` are the inputs after x.
Tensor run(std::string_view op, Job& job, const Tensor& out, const Tensor& x, const auto*... others) {
  if (out) {
    plan::expect_out(op, job, out.view(),
                     std::array<const View*, 1 + sizeof...(others)>{&x.view(), others...});
  }
  const plan::Layout layout = plan::layout_of(job, x.view());
  const LaidOut input(x, layout.input_strides);
  job.streams.x = input.view().data;
  if (job.options.overflow == Overflow::kRaise) check_overflow(job, x);

  job.streams.keep_other_half = out && job.streams.half_block != HalfBlock::kNo;
  if (out && out.view().has_layout(layout.strides)) {
    launch_into(job, out, x.view().device, false);
    return {};
  }
  Tensor result = x.empty(layout.sizes, layout.strides, job.streams.out_dtype);
  if (job.streams.keep_other_half) result.copy_from(out);
  launch_into(job, result, x.view().device, true);
  if (!out) return result;
  out.copy_from(result);
  return {};
}

Tensor requant(const Out& out, const Tensor& x, const Tensor& input_scale,
               const MaybeTensor& input_zero_point, const Tensor& output_scale,
               const MaybeTensor& output_zero_point, const Int& axis, const MaybeTensor& bias,
               const String& rounding, const String& arithmetic, const MaybeDType& dtype,
               const Int& quant_min, const Int& quant_max, const bool& clamp, const MaybeString& overflow) {
  Job job = plan::requant(x.view(), input_scale.view(), input_zero_point.optional_view(), output_scale.view(),
                          output_zero_point.optional_view(), axis, bias.optional_view(), rounding, arithmetic,
                          dtype, quant_min, quant_max, clamp, overflow);
  return run("requant", job, out, x, &input_scale.view(), input_zero_point.optional_view(),
             &output_scale.view(), output_zero_point.optional_view(), bias.optional_view());
}

Tensor requant_scalar(const Tensor& x, const double& input_scale, const Int& input_zero_point,
                      const double& output_scale, const Int& output_zero_point, const Int& axis,
                      const MaybeTensor& bias, const String& rounding, const String& arithmetic,
                      const MaybeDType& dtype, const Int& quant_min, const Int& quant_max, const bool& clamp,
                      const MaybeString& overflow) {
  const int64_t zero_points[] = {input_zero_point.value_or(0), output_zero_point.value_or(0)};
  const View input_zero{&zero_points[0], DType::kInt64}, output_zero{&zero_points[1], DType::kInt64};
  Job job = plan::requant(x.view(), {&input_scale, DType::kFloat64}, &input_zero,
                          {&output_scale, DType::kFloat64}, &output_zero, axis, bias.optional_view(),
                          rounding, arithmetic, dtype, quant_min, quant_max, clamp, overflow);
  return run("requant", job, {}, x);
}

Tensor requant_fixed(const Out& out, const Tensor& x, const Tensor& multiplier, const Tensor& shift,
                     const MaybeTensor& input_zero_point, const MaybeTensor& output_zero_point,
                     const Int& axis, const MaybeTensor& bias, const MaybeString& rounding,
                     const bool& double_round, const MaybeDType& dtype, const Int& quant_min,
                     const Int& quant_max, const bool& clamp, const MaybeString& overflow) {
  Job job = plan::requant_fixed(x.view(), multiplier.view(), shift.view(), input_zero_point.optional_view(),
                                output_zero_point.optional_view(), axis, bias.optional_view(), rounding,
                                double_round, dtype, quant_min, quant_max, clamp, overflow);
  return run("requant_fixed", job, out, x, &multiplier.view(), &shift.view(),
             input_zero_point.optional_view(), output_zero_point.optional_view(), bias.optional_view());
}

Tensor quant(const Out& out, const Tensor& x, const Tensor& scale, const MaybeTensor& zero_point,
             const Int& axis, const MaybeInts& block_size, const MaybeDType& dtype, const Int& quant_min,
             const Int& quant_max, const String& rounding, const bool& divide) {
  Job job = plan::quant(x.view(), scale.view(), zero_point.optional_view(), axis, block_size, dtype,
                        quant_min, quant_max, rounding, divide);
  return run("quant", job, out, x, &scale.view(), zero_point.optional_view());
}

Tensor dequant(const Out& out, const Tensor& x, const Tensor& scale, const MaybeTensor& zero_point,
               const Int& axis, const MaybeInts& block_size, const MaybeDType& dtype) {
  Job job = plan::dequant(x.view(), scale.view(), zero_point.optional_view(), axis, block_size, dtype);
  return run("dequant", job, out, x, &scale.view(), zero_point.optional_view());
}

// The result, and then the mask if there is room for it.
template <size_t kOutputs>
std::array<Tensor, kOutputs> gated_fake_quant(const Tensor& x, const Tensor& scale,
                                              const MaybeTensor& zero_point, const int64_t& quant_min,
                                              const int64_t& quant_max, const Int& axis,
                                              const MaybeInts& block_size, const String& rounding,
                                              const bool& divide, const MaybeTensor& enabled,
                                              const bool& relu) {
  Job job = plan::gated_fake_quant(x.view(), scale.view(), zero_point.optional_view(), quant_min, quant_max,
                                   axis, block_size, rounding, divide, enabled.optional_view(), relu);
  std::array<Tensor, kOutputs> outputs;
  if constexpr (kOutputs == 2) outputs[1] = attach_mask(job, x);
  outputs[0] = run("fake_quant", job, {}, x);
  return outputs;
}

std::array<Tensor, 1> fake_quant(const Tensor& x, const Tensor& scale, const MaybeTensor& zero_point,
                                 const int64_t& quant_min, const int64_t& quant_max, const Int& axis,
                                 const MaybeInts& block_size, const String& rounding, const bool& divide) {
  return gated_fake_quant<1>(x, scale, zero_point, quant_min, quant_max, axis, block_size, rounding, divide,
                             MaybeTensor(), false);
}

ObserverState state_of(const Tensor& min_val, const Tensor& max_val, const Tensor& scale,
                       const Tensor& zero_point) {
  const auto floats = [](const Tensor& tensor) { return static_cast<float*>(tensor.mutable_data()); };
  return {floats(min_val), floats(max_val), floats(scale), static_cast<int32_t*>(zero_point.mutable_data())};
}

void observe(const Tensor& x, const Tensor& min_val, const Tensor& max_val, const Tensor& scale,
             const Tensor& zero_point, const int64_t& quant_min, const int64_t& quant_max, const Int& axis,
             const MaybeInts& block_size, const String& update, const double& averaging_constant,
             const Int& symmetric_zero_point, const MaybeTensor& eps, const Float& range_min,
             const Float& range_max, const MaybeTensor& enabled, const bool& relu) {
  Job job =
      plan::observe(x.view(), min_val.view(), max_val.view(), scale.view(), zero_point.view(), quant_min,
                    quant_max, axis, block_size, update, averaging_constant, symmetric_zero_point,
                    eps.optional_view(), range_min, range_max, enabled.optional_view(), relu);
  job.observation.state = state_of(min_val, max_val, scale, zero_point);
  const LaidOut input(x, x.view().result_strides());
  job.streams.x = input.view().data;
  launch(job, x.view().device, 0);
}

// The result, and the mask, which is empty unless it was asked for.
std::array<Tensor, 2> observe_fake_quant(const Tensor& x, const Tensor& min_val, const Tensor& max_val,
                                         const Tensor& scale, const Tensor& zero_point,
                                         const int64_t& quant_min, const int64_t& quant_max, const Int& axis,
                                         const MaybeInts& block_size, const String& update,
                                         const double& averaging_constant, const Int& symmetric_zero_point,
                                         const MaybeTensor& eps, const Float& range_min,
                                         const Float& range_max, const MaybeTensor& enabled, const bool& relu,
                                         const MaybeTensor& fake_quant_enabled, const bool& divide,
                                         const bool& with_mask) {
  Job job = plan::observe_fake_quant(
      x.view(), min_val.view(), max_val.view(), scale.view(), zero_point.view(), quant_min, quant_max, axis,
      block_size, update, averaging_constant, symmetric_zero_point, eps.optional_view(), range_min, range_max,
      enabled.optional_view(), relu, fake_quant_enabled.optional_view(), divide, with_mask);
  job.observation.state = state_of(min_val, max_val, scale, zero_point);
  Tensor mask = with_mask ? attach_mask(job, x) : mask_for(0, x);
  return {run("observe", job, {}, x), std::move(mask)};
}

// The memory for x's gradient. An incoming gradient with other strides is first copied into it, and the
// kernel then works in place, so no second buffer is needed.
Tensor gradient_buffer(const Tensor& grad, Sizes strides, const void*& incoming) {
  const bool in_layout = grad.view().has_layout(strides);
  Tensor buffer =
      in_layout ? grad.empty(grad.view().sizes, strides, grad.view().dtype) : grad.copy_with_strides(strides);
  incoming = (in_layout ? grad : buffer).view().data;
  return buffer;
}

Tensor straight_through(const Tensor& grad, const Tensor& mask, const Ints& strides) {
  Job job = plan::straight_through(grad.view(), mask.view(), strides);
  Tensor result = gradient_buffer(grad, strides, job.streams.x);
  job.streams.mask = static_cast<uint32_t*>(const_cast<void*>(mask.view().data));
  launch_into(job, result, grad.view().device, true);
  return result;
}

// The gradients for x, the scale and the zero point. The last two are float64; an absent zero point gets 0.
std::array<Tensor, 3> lsq(const Tensor& grad, const Tensor& x, const Tensor& scale,
                          const MaybeTensor& zero_point, const int64_t& quant_min, const int64_t& quant_max,
                          const Int& axis, const MaybeInts& block_size, const String& rounding,
                          const bool& divide, const MaybeTensor& enabled, const bool& relu) {
  // A sum lies where its parameter does, so the parameters must be dense.
  const auto make_dense = [](const Tensor& tensor) {
    return LaidOut(tensor, tensor.view().result_strides());
  };
  const LaidOut dense_scale = make_dense(scale),
                dense_zero_point = make_dense(zero_point ? zero_point : scale);
  const View* params[] = {&dense_scale.view(), zero_point ? &dense_zero_point.view() : nullptr};
  Job job = plan::lsq(grad.view(), x.view(), *params[0], params[1], quant_min, quant_max, axis, block_size,
                      rounding, divide, enabled.optional_view(), relu);

  const LaidOut input = make_dense(x);
  job.streams.x = input.view().data;
  std::array<Tensor, 3> gradients{gradient_buffer(grad, input.view().strides, job.streams.second)};
  for (int p = 0; p < 2; ++p) {
    const View shape = params[p] ? *params[p] : View{};
    Tensor& sums = gradients[1 + p] = x.empty(shape.sizes, shape.strides, DType::kFloat64);
    sums.zero();
    if (params[p]) job.sums[p] = static_cast<double*>(sums.mutable_data());
  }
  launch_into(job, gradients[0], x.view().device, true);
  return gradients;
}

Tensor cast_deq(const Out& out, const Tensor& x, const Ints& deq, const std::optional<bool>& half_block) {
  Job job = plan::cast_deq(x.view(), deq, half_block);
  return run("cast_deq", job, out, x);
}

Tensor cast_half(const Tensor& x, const double& scale) {
  Job job = plan::cast_half(x.view(), scale);
  return run("cast_half", job, {}, x);
}

Tensor add_deq_relu(const Tensor& a, const Tensor& b, const double& scale) {
  Job job = plan::add_deq_relu(a.view(), b.view(), scale);
  const LaidOut addend(b, a.view().result_strides());
  job.streams.second = addend.view().data;
  return run("add_deq_relu", job, {}, a);
}

}  // namespace

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("requant", boxed_allocating<requant>).impl("_requant_out", boxed_void<requant>);
  library.impl("requant.scalar", boxed<requant_scalar>);
  library.impl("requant_fixed", boxed_allocating<requant_fixed>)
      .impl("_requant_fixed_out", boxed_void<requant_fixed>);
  library.impl("quant", boxed_allocating<quant>).impl("_quant_out", boxed_void<quant>);
  library.impl("dequant", boxed_allocating<dequant>).impl("_dequant_out", boxed_void<dequant>);
  library.impl("fake_quant", boxed<fake_quant>).impl("gated_fake_quant", boxed<gated_fake_quant<1>>);
  library.impl("_fake_quant_with_mask", boxed<gated_fake_quant<2>>);
  library.impl("observe", boxed_void<observe>).impl("_observe_fake_quant", boxed<observe_fake_quant>);
  library.impl("_straight_through", boxed<straight_through>).impl("_lsq", boxed<lsq>);
  library.impl("cast_deq", boxed_allocating<cast_deq>).impl("_cast_deq_out", boxed_void<cast_deq>);
  library.impl("cast_half", boxed<cast_half>).impl("add_deq_relu", boxed<add_deq_relu>);
}

}  // namespace qk
