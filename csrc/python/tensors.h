// torch's tensors as Python holds them. They are read through DLPack's C interface and made by torch's public
// functions, so this depends on no layout of torch's, and one binary still serves every release.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "plan/view.h"

namespace qk::python {

// The result of a call of Python's C API.
inline pybind11::object checked(PyObject* result) {
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// Before any of the others.
void look_up_torch();

// Whether the object is a Tensor or a Parameter, and of no subclass.
bool is_plain_type(PyObject* object);

// Nothing, unless the object is a plain CPU or CUDA tensor whose memory holds its values, and autograd has
// no interest in it. The view's owner is the object.
std::optional<View> plain_view(PyObject* object);

inline PyObject* object_of(const View& view) { return static_cast<PyObject*>(const_cast<void*>(view.owner)); }

std::optional<DType> dtype_of(PyObject* object);

// A new tensor, and its memory.
struct Allocated {
  pybind11::object tensor;
  void* data;
};

// `like` is a dense plain view, whose sizes and strides the result has.
Allocated empty_like(const View& like, DType dtype);
Allocated empty_flat(const View& beside, int64_t count, DType dtype);

}  // namespace qk::python
