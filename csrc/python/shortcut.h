#pragma once

#include <pybind11/pybind11.h>

namespace qk::python {

// Adds shortcut() and allow_shortcuts(). python/qk/_ops/shortcut.py describes them.
void bind_shortcuts(pybind11::module_& module);

}  // namespace qk::python
