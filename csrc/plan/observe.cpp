// observe, alone and fused with fake_quant.

#include "core/quant.h"
#include "plan/ops.h"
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
    const PerDim grid = planner.granularity().grid();
    if (std::ranges::equal(sizes, Sizes(grid))) return;
    planner.refuse(member.name, " has shape ", sizes, ", but block_size ", *block_size, " on x of shape ",
                   x.sizes, " needs ", Sizes(grid));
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

Observer make_observer(const Checks& checks, const Options& o, std::string_view update, double constant,
                       Int symmetric_zero_point, std::optional<double> range_min,
                       std::optional<double> range_max) {
  if (o.quant_min == o.quant_max) {
    checks.refuse("quant_min and quant_max are both ", o.quant_min, ", but must differ to give a scale");
  }
  if (!(constant >= 0 && constant <= 1)) {
    checks.refuse("averaging_constant is ", Exactly{constant}, ", but must be in [0, 1]");
  }
  const int64_t zero_point = symmetric_zero_point.value_or(0);
  if (zero_point < -kFakeQuantLimit || zero_point > kFakeQuantLimit) {
    checks.refuse("symmetric_zero_point is ", zero_point, ", but must be in [", -kFakeQuantLimit, ", ",
                  kFakeQuantLimit, "]");
  }
  return {
      .update = checks.parse("update", update, kUpdates),
      .symmetric = symmetric_zero_point.has_value(),
      .symmetric_zero_point = static_cast<int32_t>(zero_point),
      .new_weight = static_cast<float>(constant),
      .old_weight = static_cast<float>(1 - constant),
      .fixed = {fixed_end(checks, "range_min", range_min, -1), fixed_end(checks, "range_max", range_max, 1)}};
}

}  // namespace

Job observe(const View& x, const View& min_val, const View& max_val, const View& scale,
            const View& zero_point, int64_t quant_min, int64_t quant_max, Int axis,
            std::optional<Sizes> block_size, std::string_view update, double averaging_constant,
            Int symmetric_zero_point, const View* eps, std::optional<double> range_min,
            std::optional<double> range_max, const View* enabled, bool relu) {
  Job job;
  Planner planner(job, Op::kObserve, "observe", x, dtypes::kFloats, axis, block_size);
  planner.range_within(quant_min, quant_max, -kFakeQuantLimit, kFakeQuantLimit, "fake_quant");
  job.options.relu = relu;
  const Member state[] = {{"min_val", min_val, kFloat32},
                          {"max_val", max_val, kFloat32},
                          {"scale", scale, kFloat32},
                          {"zero_point", zero_point, kInt32}};
  expect_state(planner, state, x, axis, block_size);

  job.observation = {.observer = make_observer(planner, job.options, update, averaging_constant,
                                               symmetric_zero_point, range_min, range_max),
                     .enabled = planner.flag("enabled", enabled),
                     .eps = planner.single("eps", eps, kFloat32, kDefaultEps),
                     .groups = scale.size()};
  if (eps) planner.expect_scale("eps", *eps, DType::kFloat32, ScaleUse::kInverted);
  planner.parameter("scale", &scale, kFloat32);
  planner.parameter("zero_point", &zero_point, kInt32);
  planner.finish();
  return job;
}

Job observe_fake_quant(const View& x, const View& min_val, const View& max_val, const View& scale,
                       const View& zero_point, int64_t quant_min, int64_t quant_max, Int axis,
                       std::optional<Sizes> block_size, std::string_view update, double averaging_constant,
                       Int symmetric_zero_point, const View* eps, std::optional<double> range_min,
                       std::optional<double> range_max, const View* enabled, bool relu,
                       const View* fake_quant_enabled, bool divide, bool) {
  Job job = observe(x, min_val, max_val, scale, zero_point, quant_min, quant_max, axis, block_size, update,
                    averaging_constant, symmetric_zero_point, eps, range_min, range_max, enabled, relu);
  const Parameter& observing = job.observation.enabled;
  // A scale that is about to be replaced may hold anything; one that is kept is checked as fake_quant's is.
  const bool kept = observing.dtype == DType::kNone && !observing.is_set();
  const auto unseen = [&](View view) { return view.data = kept ? view.data : nullptr, view; };
  const View unseen_zero_point = unseen(zero_point);
  const Job second = gated_fake_quant(x, unseen(scale), &unseen_zero_point, quant_min, quant_max, axis,
                                      block_size, "half_even", divide, fake_quant_enabled, relu);
  job.options = second.options;
  job.gate = second.gate;
  return job;
}

}  // namespace qk::plan
