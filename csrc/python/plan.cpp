#include "python/plan.h"

#include <pybind11/stl.h>

#include <list>

#include "plan/arguments.h"
#include "plan/format.h"
#include "plan/names.h"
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

// Reads an argument from Python, where a tensor is a View and a dtype is its name. Text and views stay in the
// Python objects, and lists here.
class Reader {
 public:
  void read(py::handle value, View& field) { field = value.cast<const OwnedView&>().view; }
  void read(py::handle value, const View*& field) {
    field = value.is_none() ? nullptr : &value.cast<const OwnedView&>().view;
  }
  void read(py::handle value, Sizes& field) { field = lists_.emplace_back(value.cast<Ints>()); }
  void read(py::handle value, DType& field) { field = dtype_named(value.cast<std::string_view>()); }
  void read(py::handle value, std::string_view& field) { field = value.cast<std::string_view>(); }
  template <class T>
    requires std::is_arithmetic_v<T>
  void read(py::handle value, T& field) {
    field = value.cast<T>();
  }
  template <class T>
  void read(py::handle value, std::optional<T>& field) {
    if (!value.is_none()) read(value, field.emplace());
  }

 private:
  std::list<Ints> lists_;
};

template <class Arguments>
Job make_job(const py::dict& values) {
  Arguments arguments;
  Reader reader;
  Arguments::fields(arguments, [&](const char* name, auto& field) { reader.read(values[name], field); });
  return plan::make_job(arguments);
}

// In order, with None for each field that is not a number or text.
template <class Arguments>
py::dict to_dict(const Arguments& arguments) {
  py::dict values;
  Arguments::fields(arguments, [&]<class T>(const char* name, const T& field) {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string_view> ||
                  std::is_same_v<T, plan::Int>) {
      values[name] = field;
    } else {
      values[name] = py::none();
    }
  });
  return values;
}

Ints to_list(Sizes values) { return {values.begin(), values.end()}; }

void bind_job(py::module_& module) {
  py::class_<Job> job(module, "Job");
  const auto property = [&](const char* name, auto get) { job.def_property_readonly(name, get); };
  property("kernel", [](const Job& j) { return name_of(j.op, kKernels); });
  property("size", [](const Job& j) { return j.size; });
  property("dtype", [](const Job& j) { return name_of(j.result_dtype(), kDTypes); });
  property("rounding", [](const Job& j) { return name_of(j.options.rounding, kRoundings); });
  property("arithmetic", [](const Job& j) { return name_of(j.options.arithmetic, kArithmetics); });
  property("overflow", [](const Job& j) { return name_of(j.options.overflow, kOverflows); });
  property("update", [](const Job& j) { return name_of(j.observation.observer.update, kUpdates); });
  property("quant_min", [](const Job& j) { return j.options.quant_min; });
  property("quant_max", [](const Job& j) { return j.options.quant_max; });
  property("rule_constants", [](const Job& j) {
    const FormatOptions& f = j.options.format;
    return std::tuple(f.divisor, f.min_scale, f.carry, f.top_exponent);
  });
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

  py::dict ops;
  plan::for_each_op([&]<class Arguments>(const Arguments& defaults) {
    constexpr plan::Signature kSignature = Arguments::kSignature;
    ops[py::cast(kSignature.name)] =
        py::make_tuple(py::cpp_function(make_job<Arguments>), to_dict(defaults), kSignature.has_out);
  });
  module.attr("OPS") = ops;

  py::list formats;
  for (const auto& named : plan::kFormats) formats.append(named.name);
  module.attr("FORMATS") = formats;
  module.def("parse_format", [](std::string_view name, std::string_view caller) {
    const Checks checks(caller);
    plan::CheckedFormat(name, DType::kFloat32, checks);
    return to_dict(plan::Format::parse(name, checks));
  });
  module.def("parse_affine_format", [](std::string_view name) {
    return to_dict(plan::AffineFormat::parse(name, Checks("AffineFormat")));
  });
}

}  // namespace qk
