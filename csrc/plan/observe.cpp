// observe, alone and fused with fake_quant.

#include "core/quant.h"
#include "plan/arguments.h"
#include "plan/planner.h"

namespace qk::plan {
namespace {

constexpr DType kFloat32[] = {DType::kFloat32}, kInt32[] = {DType::kInt32};
constexpr double kDefaultEps = FLT_EPSILON;

struct Member {
  std::string_view name;
  const View& view;
  DTypes dtypes;
};

// A parameter's shape says how it is read. State must have the shape that the options ask for: one element
// would otherwise serve any number of channels.
void expect_state_shape(const Planner& planner, const Member& member, const View& x, Int axis,
                        std::optional<Sizes> block_size) {
  const Sizes sizes = member.view.sizes;
  if (axis && block_size) planner.refuse("axis and block_size are both given, but only one may be");
  if (axis) {
    const int64_t channels = x.sizes[*axis < 0 ? *axis + x.rank() : *axis];
    if (sizes.size() == 1 && sizes[0] == channels) return;
    planner.refuse(member.name, " has shape ", sizes, ", but x, of shape ", x.sizes, ", has ", channels,
                   " channels along axis ", *axis);
  }
  if (block_size) {
    const PerDim counts = planner.granularity().block_counts();
    if (std::ranges::equal(sizes, Sizes(counts))) return;
    planner.refuse(member.name, " has shape ", sizes, ", but block_size ", *block_size, " on x of shape ",
                   x.sizes, " needs ", Sizes(counts));
  }
  if (member.view.size() != 1) {
    planner.refuse(member.name, " has shape ", sizes,
                   ", but must have one element without axis or block_size");
  }
}

void expect_state(const Planner& planner, std::span<const Member> members, const View& x, Int axis,
                  std::optional<Sizes> block_size) {
  for (const Member& member : members) {
    const View& view = member.view;
    planner.expect_dtype_of(member.name, view, member.dtypes);
    if (view.device != x.device) {
      planner.refuse(member.name, " is on device ", view.device, ", but must be on ", x.device, " with x");
    }
    expect_state_shape(planner, member, x, axis, block_size);
    if (view.size() > 1 && !view.has_layout(contiguous_strides(view.sizes))) {
      planner.refuse(member.name, " has strides ", view.strides, ", but must be contiguous");
    }
    const auto overlaps = [&](const Member& other) {
      return &other != &member && view.may_overlap(other.view);
    };
    if (view.may_overlap(x) || std::ranges::any_of(members, overlaps)) {
      planner.refuse(member.name, " overlaps another argument, but must have memory of its own");
    }
  }
}

// NaN if the end is not fixed. `sign` is that of its side of zero.
float fixed_end(const Checks& checks, std::string_view name, std::optional<double> end, int sign) {
  if (!end) return NAN;
  if (!(*end * sign >= 0 && *end * sign <= FLT_MAX)) {
    checks.refuse(name, " is ", Exactly{*end}, ", but must be finite in float32, and not ",
                  sign < 0 ? "positive" : "negative");
  }
  return static_cast<float>(*end) + 0.0f;
}

Observer make_observer(const Checks& checks, const Options& o, const ObserveArguments& a) {
  const double constant = a.averaging_constant;
  if (o.quant_min == o.quant_max) {
    checks.refuse("quant_min and quant_max are both ", o.quant_min, ", but must differ to give a scale");
  }
  if (!(constant >= 0 && constant <= 1)) {
    checks.refuse("averaging_constant is ", Exactly{constant}, ", but must be in [0, 1]");
  }
  const int64_t zero_point = a.symmetric_zero_point.value_or(0);
  if (zero_point < -kFakeQuantLimit || zero_point > kFakeQuantLimit) {
    checks.refuse("symmetric_zero_point is ", zero_point, ", but must be in [", -kFakeQuantLimit, ", ",
                  kFakeQuantLimit, "]");
  }
  return {.update = checks.parse("update", a.update, kUpdates),
          .symmetric = a.symmetric_zero_point.has_value(),
          .symmetric_zero_point = static_cast<int32_t>(zero_point),
          .new_weight = static_cast<float>(constant),
          .old_weight = static_cast<float>(1 - constant),
          .fixed = {fixed_end(checks, "range_min", a.range_min, -1),
                    fixed_end(checks, "range_max", a.range_max, 1)}};
}

}  // namespace

Job make_job(const ObserveArguments& a) {
  Job job;
  Planner planner(job, Op::kObserve, "observe", a.x, dtypes::kFloats, a.axis, a.block_size);
  planner.range_within(a.quant_min, a.quant_max, -kFakeQuantLimit, kFakeQuantLimit, "fake_quant");
  a.ActivationArguments::copy_to(job.options, planner);
  const Member state[] = {{"min_val", a.min_val, kFloat32},
                          {"max_val", a.max_val, kFloat32},
                          {"scale", a.scale, kFloat32},
                          {"zero_point", a.zero_point, kInt32}};
  expect_state(planner, state, a.x, a.axis, a.block_size);
  if (a.gain) {
    if (a.relu || job.options.clamps) planner.refuse("a gain and an activation are both given");
    planner.expect_dtype("the dtype of an x with a gain", a.x.dtype, kFloat32);
    const Member gain[] = {{"gain", *a.gain, kFloat32}};
    expect_state(planner, gain, a.x, a.axis, a.block_size);
  }

  job.observation = {.observer = make_observer(planner, job.options, a),
                     .enabled = planner.flag("enabled", a.enabled),
                     .eps = planner.single("eps", a.eps, kFloat32, kDefaultEps),
                     .groups = a.scale.size()};
  if (a.eps) planner.expect_scale("eps", *a.eps, DType::kFloat32, ScaleUse::kInverted);
  planner.parameter("scale", &a.scale, kFloat32);
  planner.parameter("zero_point", &a.zero_point, kInt32);
  planner.parameter("gain", a.gain, kFloat32);
  planner.finish();
  return job;
}

Job make_job(const ObserveFakeQuantArguments& a) {
  const AffineFormat format = AffineFormat::parse(a.format, Checks("observe"));
  ObserveArguments first = a;
  first.quant_min = format.quant_min;
  first.quant_max = format.quant_max;
  first.symmetric_zero_point = format.symmetric_zero_point;
  Job job = make_job(first);

  // A scale that is about to be replaced may hold anything; one that is kept is checked as fake_quant's is.
  const Parameter& observing = job.observation.enabled;
  if (observing.dtype != DType::kNone || observing.is_set())
    first.scale.data = first.zero_point.data = nullptr;
  const FakeQuantArguments rounding{
      {a.x, first.scale, &first.zero_point}, a, format, format.quant_min, format.quant_max};
  const Job second = make_job(GatedFakeQuantArguments{rounding, a, a.fake_quant_enabled});
  job.options = second.options;
  job.gate = second.gate;
  job.options.folds = a.gain != nullptr;
  job.options.unfold = a.unfold;
  if (a.unfold && !a.gain) Checks("observe").refuse("unfold is set, but there is no gain");
  return job;
}

Job make_job(const ObserveWithCodesArguments& a) {
  const Job job = make_job(static_cast<const ObserveFakeQuantArguments&>(a));
  const Checks checks("observe");
  checks.expect_dtype("the dtype of an x with codes", a.x.dtype, dtypes::kFloatsWithCodes);
  if (a.gain) checks.refuse("an x with a gain can have no codes");
  if (job.options.quant_max - job.options.quant_min >= kMostCodes) {
    checks.refuse("the format ", a.format, " has more codes than a byte can tell apart");
  }
  return job;
}

}  // namespace qk::plan
