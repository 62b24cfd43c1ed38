// qk._C: build facts, the choice of ISA, the tables that Python shares, the planner and the shortcuts.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/element.h"
#include "core/multiplier.h"
#include "cpu/isa.h"
#include "cpu/pages.h"
#include "plan/names.h"
#include "python/plan.h"
#include "python/shortcut.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  module.attr("COMPILER") = QK_COMPILER;
  module.attr("CUDA_VERSION") = QK_CUDA_VERSION;
  module.attr("CUDA_ARCHITECTURES") = QK_CUDA_ARCHITECTURES;
  module.attr("WHY_NO_CUDA") = QK_WHY_NO_CUDA;

  module.def("isas", [] {
    py::dict why_missing;
    for (const qk::cpu::Isa& isa : qk::cpu::isas()) why_missing[py::cast(isa.name)] = isa.missing;
    return why_missing;
  });
  module.def("active_isa", [] { return qk::cpu::active_isa().name; });
  module.def("choose_isa", qk::cpu::choose_isa);
  module.def("allow_huge_pages", qk::cpu::allow_huge_pages);

  module.def("quantize_multiplier", [](double ratio) {
    const qk::Multiplier multiplier = qk::quantize_multiplier(ratio);
    return std::pair(multiplier.value, multiplier.shift);
  });

  py::list elements, floats, roundings;
  for (const qk::ElementType& e : qk::kElementTypes) {
    elements.append(py::make_tuple(e.name, e.bits, e.lowest(), e.highest(), name_of(e.storage, qk::kDTypes)));
  }
  for (const qk::FloatType& f : qk::kFloatTypes) {
    floats.append(py::make_tuple(f.name, f.bits, f.mantissa_bits, f.top, name_of(f.storage, qk::kDTypes)));
  }
  for (const auto& [name, mode] : qk::kRoundings) {
    if (name == name_of(mode, qk::kRoundings)) roundings.append(name);
  }
  module.attr("ELEMENT_TYPES") = elements;
  module.attr("FLOAT_TYPES") = floats;
  module.attr("ROUNDINGS") = roundings;

  qk::bind_planner(module);
  qk::python::bind_shortcuts(module);
}
