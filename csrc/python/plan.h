#pragma once

#include <pybind11/pybind11.h>

namespace qk {

// Adds View, Job and each op's planner, so that Python repeats none of the checks.
void bind_planner(pybind11::module_& module);

}  // namespace qk
