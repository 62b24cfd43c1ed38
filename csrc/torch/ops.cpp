// The ops' native kernels: plan the job, give it memory, and launch it.

#include <array>

#include "plan/result.h"
#include "torch/backend.h"
#include "torch/boxing.h"
#include "torch/cuda_graphs.h"

namespace qk {
namespace {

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

Tensor flat(int64_t size, DType dtype, const Tensor& x) {
  const int64_t sizes[] = {size}, strides[] = {1};
  return x.empty(sizes, strides, dtype);
}

Tensor row_major(Tensor tensor) {
  const PerDim strides = contiguous_strides(tensor.view().sizes);
  return tensor.view().has_layout(strides) ? std::move(tensor) : tensor.copy_with_strides(strides);
}

Tensor mask_for(int64_t elements, const Tensor& x) {
  return flat(ceil_div(elements, kMaskBits), DType::kInt32, x);
}

Tensor attach_mask(Job& job, const Tensor& x) {
  Tensor mask = mask_for(job.size, x);
  job.streams.mask = static_cast<uint32_t*>(mask.mutable_data());
  return mask;
}

void launch_into(Job& job, const Tensor& result, Device device, bool fresh) {
  job.streams.out = result.mutable_data();
  const int64_t bytes = result.view().size() * size_of(job.streams.out_dtype);
  // New pages have just been zeroed through the cache, so there is nothing to gain by going around it.
  job.streams.past_cache =
      !fresh && bytes >= kBeyondCache && reinterpret_cast<uintptr_t>(job.streams.out) % 64 == 0;
  launch(job, device, fresh ? bytes : 0);
}

// A pass that writes only the mask, so that an overflow leaves the output untouched.
void check_overflow(Job job, const Tensor& x) {
  expect_may_wait(x.view().device);
  const DType dtype = std::exchange(job.streams.out_dtype, DType::kNone);
  Tensor mask = attach_mask(job, x);
  launch(job, x.view().device, 0);
  if (!x.view().on_host()) mask = mask.copy_to_host();
  job.streams.out_dtype = dtype;
  plan::expect_no_overflow(job, x.view(), static_cast<const uint32_t*>(mask.view().data));
}

// Runs the job on x. Returns the result, unless it went to `out`.
Tensor run(Job& job, const Tensor& x, const Tensor& out = {}) {
  const plan::Layout layout = plan::layout_of(job, x.view());
  const LaidOut input(x, layout.input_strides);
  job.streams.x = input.view().data;
  if (job.options.overflow == Overflow::kRaise) check_overflow(job, x);

  job.streams.keep_other_half = out && job.streams.half_block != HalfBlock::kNo;
  if (out && out.view().has_layout(layout.strides)) {
    launch_into(job, out, x.view().device, false);
    return {};
  }
  Tensor result = x.empty(layout.sizes, layout.strides, job.result_dtype());
  if (job.streams.keep_other_half) result.copy_from(out);
  launch_into(job, result, x.view().device, true);
  if (!out) return result;
  out.copy_from(result);
  return {};
}

// An op's kernel, unless it has an overload below: one result, with an element for each of x's.
template <class Arguments>
Tensor kernel(const Arguments& a) {
  Job job = plan::make_job(a);
  return run(job, tensor_of(a.x));
}

template <class Arguments>
void kernel_into(const Tensor& out, const Arguments& a) {
  Job job = plan::make_job(a);
  plan::expect_out(Arguments::kSignature.name, job, out.view(), tensor_arguments(a));
  run(job, tensor_of(a.x), out);
}

std::array<Tensor, 2> kernel(const plan::FakeQuantWithMaskArguments& a) {
  Job job = plan::make_job(a);
  Tensor mask = attach_mask(job, tensor_of(a.x));
  return {run(job, tensor_of(a.x)), std::move(mask)};
}

ObserverState state_of(const plan::ObserveArguments& a) {
  return a.state([](const View& view) { return tensor_of(view).mutable_data(); });
}

std::array<Tensor, 0> kernel(const plan::ObserveArguments& a) {
  Job job = plan::make_job(a);
  job.observation.state = state_of(a);
  const LaidOut input(tensor_of(a.x), a.x.result_strides());
  job.streams.x = input.view().data;
  launch(job, a.x.device, 0);
  return {};
}

// The result, and the mask, which is empty unless it was asked for.
std::array<Tensor, 2> kernel(const plan::ObserveFakeQuantArguments& a) {
  Job job = plan::make_job(a);
  job.observation.state = state_of(a);
  const Tensor& x = tensor_of(a.x);
  Tensor mask = a.with_mask ? attach_mask(job, x) : mask_for(0, x);
  return {run(job, x), std::move(mask)};
}

std::array<Tensor, 4> kernel(const plan::ObserveWithCodesArguments& a) {
  Job job = plan::make_job(a);
  job.observation.state = state_of(a);
  const Tensor& x = tensor_of(a.x);
  Tensor mask = a.with_mask ? attach_mask(job, x) : mask_for(0, x);
  Tensor codes = flat(job.size, DType::kUInt8, x), has_code = mask_for(job.size, x);
  job.streams.codes = static_cast<uint8_t*>(codes.mutable_data());
  job.streams.has_code = static_cast<uint32_t*>(has_code.mutable_data());
  return {run(job, x), std::move(mask), std::move(codes), std::move(has_code)};
}

Tensor kernel(const plan::DecodeArguments& a) {
  Job job = plan::make_job(a);
  job.streams.mask = static_cast<uint32_t*>(const_cast<void*>(a.has_code.data));
  return run(job, tensor_of(a.x));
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

Tensor kernel(const plan::StraightThroughArguments& a) {
  Job job = plan::make_job(a);
  Tensor result = gradient_buffer(tensor_of(a.grad), a.strides, job.streams.x);
  job.streams.mask = static_cast<uint32_t*>(const_cast<void*>(a.mask.data));
  launch_into(job, result, a.grad.device, true);
  return result;
}

// The gradients for x, the scale and the zero point. The last two are float64; an absent zero point gets 0.
std::array<Tensor, 3> kernel(plan::LsqArguments a) {
  // A sum lies where its parameter does, so the parameters must be dense.
  const auto make_dense = [](const View& view) { return LaidOut(tensor_of(view), view.result_strides()); };
  const LaidOut scale = make_dense(a.scale), zero_point = make_dense(a.zero_point ? *a.zero_point : a.scale);
  a.scale = scale.view();
  if (a.zero_point) a.zero_point = &zero_point.view();
  Job job = plan::make_job(a);

  const LaidOut input = make_dense(a.x);
  job.streams.x = input.view().data;
  std::array<Tensor, 3> gradients{
      gradient_buffer(tensor_of(a.grad), input.view().strides, job.streams.second)};
  const View* params[] = {&a.scale, a.zero_point};
  for (int p = 0; p < 2; ++p) {
    const View shape = params[p] ? *params[p] : View{};
    Tensor& sums = gradients[1 + p] = tensor_of(a.x).empty(shape.sizes, shape.strides, DType::kFloat64);
    sums.zero();
    if (params[p]) job.sums[p] = static_cast<double*>(sums.mutable_data());
  }
  launch_into(job, gradients[0], a.x.device, true);
  return gradients;
}

std::array<Tensor, 2> kernel(const plan::FoldGradientsArguments& a) {
  Job job = plan::make_job(a);
  const Tensor& grad = tensor_of(a.grad);
  const LaidOut weight(tensor_of(a.weight), a.strides);
  std::array<Tensor, 2> gradients{gradient_buffer(grad, a.strides, job.streams.x),
                                  flat(job.rows.count, DType::kFloat32, grad)};
  job.streams.second = weight.view().data;
  if (a.mask) job.streams.mask = static_cast<uint32_t*>(const_cast<void*>(a.mask->data));
  job.rows.gain_gradient = static_cast<float*>(gradients[1].mutable_data());
  launch_into(job, gradients[0], a.grad.device, true);
  return gradients;
}

Tensor kernel(const plan::AddDeqReluArguments& arguments) {
  Job job = plan::make_job(arguments);
  const LaidOut addend(tensor_of(arguments.b), arguments.a.result_strides());
  job.streams.second = addend.view().data;
  return run(job, tensor_of(arguments.a));
}

Tensor kernel(const plan::TensorScaleArguments& a) {
  Job job = plan::make_job(a);
  Tensor result = tensor_of(a.x).empty({}, {}, DType::kFloat32);
  if (job.size == 0) result.fill(1);
  const LaidOut input(tensor_of(a.x), a.x.result_strides());
  job.streams.x = input.view().data;
  launch_into(job, result, a.x.device, true);
  return result;
}

// run(), once the job has any tensor scale that it needs.
Tensor run_blocks(Job& job, const plan::BlockArguments& a) {
  const bool wanted = job.blocks.lacks_tensor_scale && !finds_tensor_scale(job);
  const Tensor g = wanted ? kernel(plan::TensorScaleArguments(a)) : Tensor();
  if (g) job.params[2] = {g.view().data, DType::kFloat32};
  return run(job, tensor_of(a.x));
}

Tensor kernel(const plan::BlockFakeQuantArguments& a) {
  Job job = plan::make_job(a);
  return run_blocks(job, a);
}

std::array<Tensor, 2> kernel(const plan::BlockFakeQuantWithMaskArguments& a) {
  Job job = plan::make_job(a);
  Tensor mask = attach_mask(job, tensor_of(a.x));
  return {run_blocks(job, a), std::move(mask)};
}

std::array<Tensor, 3> kernel(const plan::BlockQuantArguments& a) {
  Job job = plan::make_job(a);
  const Tensor& x = tensor_of(a.x);
  const auto [counts, strides] = plan::block_grid(a);
  const DType offset_dtype = job.blocks.offset_dtype;
  Tensor scale = x.empty(counts, strides, job.blocks.scale_dtype);
  Tensor offset =
      offset_dtype == DType::kNone ? flat(0, DType::kFloat32, x) : x.empty(counts, strides, offset_dtype);
  job.blocks.scale = scale.mutable_data();
  job.blocks.offset = offset.mutable_data();
  return {run_blocks(job, a), row_major(std::move(scale)), row_major(std::move(offset))};
}

Tensor kernel(const plan::BlockDequantArguments& a) {
  Job job = plan::make_job(a);
  return run(job, tensor_of(a.codes));
}

Tensor kernel(const plan::PackArguments& a) {
  Job job = plan::make_job(a);
  return run(job, tensor_of(a.codes));
}

Tensor kernel(const plan::UnpackArguments& a) {
  Job job = plan::make_job(a);
  return run(job, tensor_of(a.packed));
}

template <class Arguments>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  const Unboxed<Arguments> unboxed(stack);
  warn_of_frozen_values(unboxed.arguments());
  box(stack, kernel(unboxed.arguments()));
}

template <class Arguments>
void boxed_into(StableIValue* stack, uint64_t, uint64_t) {
  const Tensor out(torch::stable::detail::to<AtenTensorHandle>(stack[0]));
  const Unboxed<Arguments> unboxed(stack + 1);
  warn_of_frozen_values(unboxed.arguments());
  kernel_into(out, unboxed.arguments());
}

}  // namespace

void register_kernels(torch::stable::detail::StableLibrary& library) {
  plan::for_each_op([&]<class Arguments>(const Arguments&) {
    const std::string name(Arguments::kSignature.name);
    library.impl(name.c_str(), boxed<Arguments>);
    if constexpr (Arguments::kSignature.has_out) {
      library.impl(("_" + name + "_out").c_str(), boxed_into<Arguments>);
    }
  });
}

}  // namespace qk
