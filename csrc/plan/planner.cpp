#include "plan/planner.h"

#include <cfloat>
#include <limits>

#include "core/element.h"
#include "plan/values.h"

namespace qk {
namespace {

const View& checked_input(const Checks& checks, const View& x, DTypes allowed) {
  checks.expect_dtype("the dtype of x", x.dtype, allowed);
  if (x.rank() > kMaxRank) checks.refuse("x has ", x.rank(), " dimensions, but may have at most ", kMaxRank);
  return x;
}

template <class Real>
double least_scale(ScaleUse use) {
  using Limits = std::numeric_limits<Real>;
  if (use == ScaleUse::kFactor) return 0;
  // A quarter of the least normal number has a reciprocal of 2^128 (or 2^1024), which just overflows.
  return (use == ScaleUse::kInverted ? Limits::min() / 4 : 0) + Limits::denorm_min();
}

}  // namespace

Planner::Planner(Job& job, Op op, std::string_view name, const View& x, DTypes x_dtypes,
                 std::optional<int64_t> axis, std::optional<Sizes> block_size)
    : Checks(name),
      job_(job),
      x_(checked_input(*this, x, x_dtypes)),
      granularity_(*this, x, axis, block_size) {
  job.op = op;
  job.size = x.size();
  job.streams.in_dtype = job.streams.out_dtype = as_kernels_see(x.dtype);
}

void Planner::output(std::optional<DType> dtype, DTypes allowed) {
  job_.streams.out_dtype = dtype.value_or(allowed[0]);
  expect_dtype("dtype", job_.streams.out_dtype, allowed);
}

void Planner::range(std::optional<int64_t> quant_min, std::optional<int64_t> quant_max) {
  const ElementType& element = *find_element_type(name_of(job_.streams.out_dtype, kDTypes));
  const int64_t lowest = element.lowest(), highest = element.highest();
  range_within(quant_min.value_or(lowest), quant_max.value_or(highest), lowest, highest, element.name);
}

void Planner::range_within(int64_t quant_min, int64_t quant_max, int64_t lowest, int64_t highest,
                           std::string_view whose) {
  for (const auto& [name, bound] : {std::pair{"quant_min", quant_min}, std::pair{"quant_max", quant_max}}) {
    if (bound < lowest || bound > highest) {
      refuse(name, " is ", bound, ", but must be in [", lowest, ", ", highest, "], the range of ", whose);
    }
  }
  if (quant_min > quant_max) {
    refuse("quant_min is ", quant_min, ", but must not exceed quant_max, which is ", quant_max);
  }
  job_.options.quant_min = static_cast<int32_t>(quant_min);
  job_.options.quant_max = static_cast<int32_t>(quant_max);
  if (quant_min < -kNarrow || quant_max > kNarrow) job_.wide = true;
}

void Planner::expect_dtype_of(std::string_view name, const View& view, DTypes allowed) const {
  if (std::ranges::find(allowed, view.dtype) == allowed.end()) {
    refuse("the dtype of ", name, " is ", view.dtype, ", but must be ", allowed);
  }
}

Parameter Planner::locate(std::string_view name, const View& param, DTypes allowed) const {
  expect_dtype_of(name, param, allowed);
  if (param.rank() > kMaxRank)
    refuse(name, " has ", param.rank(), " dimensions, but may have at most ", kMaxRank);
  const bool one = param.size() == 1;
  if (param.device != x_.device && !(one && param.on_host())) {
    refuse(name, " is on device ", param.device, ", but must be on ", x_.device,
           " with x, or be one element on the CPU");
  }
  if (one && param.readable()) return {.constant = read_parameter<double>(param.data, param.dtype, 0)};
  return {.data = param.data, .dtype = param.dtype};
}

void Planner::parameter(std::string_view name, const View* param, DTypes allowed) {
  const int slot = slot_++;
  if (param == nullptr) return;
  job_.params[slot] = locate(name, *param, allowed);
  if (granularity_.read(slot, name, *param) > 1 && job_.op == Op::kRequant) {
    refuse(name, " has shape ", param->sizes, ", but may vary along only one dimension");
  }
}

Parameter Planner::single(std::string_view name, const View* value, DTypes allowed, double if_absent) const {
  if (value == nullptr) return {.constant = if_absent};
  if (value->size() != 1) refuse(name, " has shape ", value->sizes, ", but must have one element");
  return locate(name, *value, allowed);
}

void Planner::gate(const View* enabled) {
  if (const Parameter gate = flag("enabled", enabled); gate.dtype == DType::kNone) {
    job_.options.bypass = !gate.is_set();
  } else {
    job_.gate = gate;
  }
}

void Planner::expect_scale(std::string_view name, const View& scale, DType precision, ScaleUse use) const {
  if (!scale.readable()) return;
  const bool single = precision == DType::kFloat32;
  const double least = single ? least_scale<float>(use) : least_scale<double>(use);
  if (const auto bad = find_outside(scale, precision, least, single ? FLT_MAX : DBL_MAX)) {
    refuse(name, " holds ", Exactly{*bad}, ", but must be finite and ",
           use == ScaleUse::kFactor ? "not negative" : "positive",
           use == ScaleUse::kInverted ? ", with a finite reciprocal," : "", " in ", precision);
  }
}

void Planner::expect_within(std::string_view name, const View* param, int64_t lowest, int64_t highest) const {
  if (param == nullptr || !param->readable()) return;
  if (const auto bad = find_outside(*param, DType::kInt32, lowest, highest)) {
    refuse(name, " holds ", Exactly{*bad}, ", but must be in [", lowest, ", ", highest, "]");
  }
}

void Planner::zero_point_width(std::string_view name, const View* zero_point, int64_t narrow_limit) {
  if (zero_point == nullptr) return;
  if (zero_point->readable()) {
    if (!find_outside(*zero_point, DType::kInt32, -narrow_limit, narrow_limit)) return;
    expect_within(name, zero_point, INT32_MIN, INT32_MAX);
    job_.wide = true;
  } else if (narrow_limit < kNarrow) {
    job_.wide = true;  // the kernel checks only against kNarrow
  }
}

}  // namespace qk
