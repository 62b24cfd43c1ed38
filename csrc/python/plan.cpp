#include "python/plan.h"

#include <pybind11/stl.h>

#include "plan/names.h"
#include "plan/ops.h"
#include "plan/result.h"

namespace py = pybind11;

namespace qk {
namespace {

using Ints = std::vector<int64_t>;

DType dtype_named(std::string_view name) {
  for (const Named<DType>& entry : kDTypes) {
    if (entry.name == name) return entry.value;
  }
  return DType::kOther;
}

// A View with the storage for its spans.
struct OwnedView {
  OwnedView(uintptr_t data, std::string_view dtype, std::string type, int index, Ints extents, Ints steps)
      : device_type(std::move(type)),
        sizes(std::move(extents)),
        strides(std::move(steps)),
        view{reinterpret_cast<const void*>(data), dtype_named(dtype), {device_type, index}, sizes, strides} {}
  OwnedView(const OwnedView&) = delete;

  std::string device_type;
  Ints sizes, strides;
  View view;
};

// How Python passes each kind of argument that a planner takes.
template <class T>
struct Passed {
  using As = T;
  static T take(T value) { return value; }
};
template <>
struct Passed<const View&> {
  using As = const OwnedView&;
  static const View& take(As owned) { return owned.view; }
};
template <>
struct Passed<const View*> {
  using As = const OwnedView*;
  static const View* take(As owned) { return owned ? &owned->view : nullptr; }
};
template <>
struct Passed<Sizes> {
  using As = const Ints&;
  static Sizes take(As values) { return values; }
};
template <>
struct Passed<std::optional<Sizes>> {
  using As = const std::optional<Ints>&;
  static std::optional<Sizes> take(As values) { return values; }
};
template <>
struct Passed<std::optional<DType>> {
  using As = std::optional<std::string>;
  static std::optional<DType> take(As name) {
    return name ? std::optional(dtype_named(*name)) : std::nullopt;
  }
};

template <class... Arguments>
auto callable(Job (*planner)(Arguments...)) {
  return [planner](typename Passed<Arguments>::As... arguments) {
    return planner(Passed<Arguments>::take(arguments)...);
  };
}

Ints to_list(Sizes values) { return {values.begin(), values.end()}; }

void bind_job(py::module_& module) {
  py::class_<Job> job(module, "Job");
  const auto property = [&](const char* name, auto get) { job.def_property_readonly(name, get); };
  property("size", [](const Job& j) { return j.size; });
  property("dtype", [](const Job& j) { return name_of(j.streams.out_dtype, kDTypes); });
  property("rounding", [](const Job& j) { return name_of(j.options.rounding, kRoundings); });
  property("arithmetic", [](const Job& j) { return name_of(j.options.arithmetic, kArithmetics); });
  property("overflow", [](const Job& j) { return name_of(j.options.overflow, kOverflows); });
  property("update", [](const Job& j) { return name_of(j.observation.observer.update, kUpdates); });
  property("quant_min", [](const Job& j) { return j.options.quant_min; });
  property("quant_max", [](const Job& j) { return j.options.quant_max; });
  property("divide", [](const Job& j) { return j.options.divide; });
  property("constants", [](const Job& j) {
    std::vector<std::optional<double>> constants;
    for (const Parameter& p : j.params) {
      constants.push_back(p.dtype == DType::kNone ? std::optional(p.constant) : std::nullopt);
    }
    return constants;
  });
  property("loops", [](const Job& j) {
    std::vector<std::tuple<int64_t, Ints, Ints>> loops;
    for (const Loop& loop : std::span(j.nest.loops, j.nest.depth)) {
      loops.emplace_back(loop.extent, to_list(loop.block), to_list(loop.stride));
    }
    return loops;
  });

  job.def("layout", [](const Job& j, const OwnedView& x) {
    const plan::Layout layout = plan::layout_of(j, x.view);
    return std::tuple(to_list(layout.sizes), to_list(layout.strides), to_list(layout.input_strides));
  });
  job.def("expect_out", [](const Job& j, std::string_view op, const OwnedView& out,
                           const std::vector<const OwnedView*>& inputs) {
    std::vector<const View*> views;
    for (const OwnedView* input : inputs) views.push_back(&input->view);
    plan::expect_out(op, j, out.view, views);
  });
  job.def("expect_no_overflow", [](const Job& j, const OwnedView& x, const OwnedView& mask) {
    plan::expect_no_overflow(j, x.view, static_cast<const uint32_t*>(mask.view.data));
  });
}

}  // namespace

void bind_planner(py::module_& module) {
  py::class_<OwnedView>(module, "View")
      .def(py::init<uintptr_t, std::string_view, std::string, int, Ints, Ints>());
  bind_job(module);
  module.def("plan_requant", callable(plan::requant));
  module.def("plan_requant_fixed", callable(plan::requant_fixed));
  module.def("plan_quant", callable(plan::quant));
  module.def("plan_dequant", callable(plan::dequant));
  module.def("plan_fake_quant", callable(plan::fake_quant));
  module.def("plan_gated_fake_quant", callable(plan::gated_fake_quant));
  module.def("plan_observe", callable(plan::observe));
  module.def("plan_observe_fake_quant", callable(plan::observe_fake_quant));
  module.def("plan_straight_through", callable(plan::straight_through));
  module.def("plan_lsq", callable(plan::lsq));
  module.def("plan_cast_deq", callable(plan::cast_deq));
  module.def("plan_cast_half", callable(plan::cast_half));
  module.def("plan_add_deq_relu", callable(plan::add_deq_relu));
}

}  // namespace qk
