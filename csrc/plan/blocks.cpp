// The block formats' ops.

#include "plan/arguments.h"
#include "plan/format.h"
#include "plan/planner.h"

namespace qk::plan {
namespace {

constexpr DType kFloat32[] = {DType::kFloat32};

BlockGrid grid_of(const View& x, Sizes block, bool has_ranges) {
  PerDim counts(x.rank());
  for (int d = 0; d < x.rank(); ++d) counts[d] = block[d] == -1 ? x.sizes[d] > 0 : x.sizes[d] / block[d];
  return {counts, has_ranges ? contiguous_strides(counts) : dense_strides(counts, x.result_order())};
}

// x, cut into a format's blocks. It holds the views that the planner points to.
class Blocking {
 public:
  Blocking(Job& job, Op op, std::string_view name, const View& x, DTypes x_dtypes,
           const CheckedFormat& format, bool has_ranges = false)
      : job_(job),
        x_(x),
        block_(format.block_of(x)),
        planner(job, op, name, x, x_dtypes, {}, Sizes(block_)),
        grid_(grid_of(x, block_, has_ranges)),
        each_block_{nullptr, DType::kFloat32, x.device, grid_.counts, grid_.strides} {
    job.options = format.options;
    job.observation.groups = each_block_.size();
  }

  // One end of each block's range, whether it is given or will be found.
  void range_end(std::string_view name, const View* given) {
    const int slot = slot_++;
    planner.parameter(name, &each_block_, kFloat32);
    if (given == nullptr) return;
    planner.expect_dtype_of(name, *given, kFloat32);
    if (given->size() != each_block_.size() || !given->has_layout(contiguous_strides(given->sizes))) {
      planner.refuse(name, " has shape ", given->sizes, ", but must be contiguous, with a value for each of ",
                     each_block_.sizes, " blocks");
    }
    if (given->device != x_.device)
      planner.refuse(name, " is on device ", given->device, ", but x is on ", x_.device);
    job_.params[slot].data = given->data;
  }

  // A scale or an offset. One of 8 bits may come as its code.
  void stored(std::string_view name, const View* given, DType dtype) {
    if (given == nullptr) return planner.parameter(name, nullptr, {});
    View& view = stored_[slot_++] = *given;
    if (view.dtype == as_kernels_see(dtype)) view.dtype = dtype;
    planner.expect_like(name, view, "the format's", dtype, grid_.counts, x_.device);
    view.dtype = as_kernels_see(dtype);
    planner.parameter(name, &view, DTypes(&view.dtype, 1));
  }

  void tensor_scale(const View* given) {
    const bool wanted = job_.options.format.tensor_scale != TensorScale::kNone;
    if (given && !wanted) planner.refuse("tensor_scale is given, but the format has none");
    job_.params[2] = planner.single("tensor_scale", given, dtypes::kFloats, 1);
    job_.blocks.lacks_tensor_scale = wanted && !given;
    // NaN is the tensor scale of a tensor that is not finite.
    const double g = job_.params[2].constant;
    if (given && g == g) planner.expect_scale("tensor_scale", *given, DType::kFloat32, ScaleUse::kDivisor);
  }

 private:
  Job& job_;
  const View& x_;
  PerDim block_;

 public:
  Planner planner;

 private:
  BlockGrid grid_;
  View each_block_, stored_[2];
  int slot_ = 0;
};

CheckedFormat format_for(const Checks& checks, std::string_view name, const View& x) {
  if (x.rank() > kMaxRank) checks.refuse("x has ", x.rank(), " dimensions, but may have at most ", kMaxRank);
  return CheckedFormat(name, x.dtype, checks);
}

Job rounding_job(Op op, std::string_view name, const BlockArguments& a, const View* enabled) {
  const Checks checks(name);
  const CheckedFormat format = format_for(checks, a.format, a.x);
  Job job;
  Blocking blocking(job, op, name, a.x, dtypes::kFloatsWithCodes, format, a.min_val);
  if (op == Op::kBlockQuant) job.set_result_dtype(format.code_dtype);
  job.blocks.scale_dtype = format.scale_dtype;
  job.blocks.offset_dtype = format.offset_dtype;

  if (!a.min_val != !a.max_val) checks.refuse("only one of min_val and max_val is given");
  job.blocks.has_ranges = a.min_val != nullptr;
  if (a.min_val && job.options.format.rule == Rule::kSignedMax) {
    checks.refuse("min_val and max_val are given, but the rule signed_max needs more than a range");
  }
  if (job.size > 0) {
    blocking.range_end("min_val", a.min_val);
    blocking.range_end("max_val", a.max_val);
  }
  blocking.tensor_scale(a.tensor_scale);
  blocking.planner.gate(enabled);
  blocking.planner.finish();
  return job;
}

}  // namespace

BlockGrid block_grid(const BlockArguments& a) {
  const Checks checks("block_quant");
  return grid_of(a.x, format_for(checks, a.format, a.x).block_of(a.x), a.min_val);
}

Job make_job(const BlockQuantArguments& a) {
  return rounding_job(Op::kBlockQuant, "block_quant", a, nullptr);
}

Job make_job(const BlockFakeQuantArguments& a) {
  return rounding_job(Op::kBlockFakeQuant, "block_fake_quant", a, a.enabled);
}

Job make_job(const BlockDequantArguments& a) {
  const Checks checks("block_dequant");
  const CheckedFormat format = format_for(checks, a.format, {nullptr, a.scale.dtype, {}, a.codes.sizes});
  const DType allowed[] = {format.code_dtype, DType::kUInt8};
  const DTypes code_dtypes(allowed, is_float8(format.code_dtype) ? 2 : 1);
  checks.expect_dtype("the dtype of codes", a.codes.dtype, code_dtypes);
  const bool as_input = format.options.format.storage == Storage::kInput;
  if (as_input) checks.expect_dtype("the dtype of scale", a.scale.dtype, dtypes::kFloatsWithCodes);

  Job job;
  Blocking blocking(job, Op::kBlockDequant, "block_dequant", a.codes, code_dtypes, format);
  blocking.planner.output(a.dtype.value_or(as_input ? a.scale.dtype : DType::kFloat32),
                          dtypes::kFloatsWithCodes);
  // block_quant gives an empty tensor where there is no offset.
  const bool wanted = format.offset_dtype != DType::kNone;
  if (wanted && !a.offset) checks.refuse("offset is missing, but the format has one");
  if (!wanted && a.offset && a.offset->size() > 0) checks.refuse("offset is given, but the format has none");
  if (job.size > 0) {
    blocking.stored("scale", &a.scale, format.scale_dtype);
    blocking.stored("offset", wanted ? a.offset : nullptr, format.offset_dtype);
  }
  blocking.tensor_scale(a.tensor_scale);
  if (job.blocks.lacks_tensor_scale) {
    checks.refuse("tensor_scale is missing, but the format has one. qk.tensor_scale(x, format) gives it");
  }
  blocking.planner.finish();
  return job;
}

Job make_job(const TensorScaleArguments& a) {
  Job job;
  Planner planner(job, Op::kTensorScale, "tensor_scale", a.x, dtypes::kFloatsWithCodes);
  job.options = CheckedFormat(a.format, a.x.dtype, planner).options;
  if (job.options.format.tensor_scale == TensorScale::kNone) planner.refuse("the format has no tensor scale");
  job.streams.out_dtype = DType::kFloat32;
  job.observation.groups = 1;
  planner.finish();
  return job;
}

}  // namespace qk::plan
