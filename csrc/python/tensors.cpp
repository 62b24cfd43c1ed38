#include "python/tensors.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "plan/names.h"

// torch hides its copy of this header from users of its stable ABI, but DLPack's ABI is stable in itself.
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>

namespace py = pybind11;

namespace qk::python {
namespace {

// Looked up once, and kept for good.
struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor"), parameter = module.attr("nn").attr("Parameter");
  py::object empty_like = module.attr("empty_like"), new_empty = tensor.attr("new_empty");
  py::object is_neg = tensor.attr("is_neg"), storage_offset = tensor.attr("storage_offset");
  py::object requires_grad = checked(PyUnicode_InternFromString("requires_grad"));
  py::object dtype = checked(PyUnicode_InternFromString("dtype"));
  py::tuple dtype_keyword = py::make_tuple(dtype);
  py::object dtypes[int(DType::kFloat64) + 1];
  const DLPackExchangeAPI* dlpack = tensor.attr("__dlpack_c_exchange_api__").cast<py::capsule>();

  Torch() {
    for (int i = 1; i < std::ssize(dtypes); ++i)
      dtypes[i] = module.attr(py::cast(name_of(DType(i), kDTypes)));
    if (dlpack->header.version.major != DLPACK_MAJOR_VERSION) dlpack = nullptr;
  }
};

const Torch* torch = nullptr;

std::optional<DLTensor> export_of(PyObject* object) {
  DLTensor tensor;
  if (torch->dlpack->dltensor_from_py_object_no_sync(object, &tensor) == 0) return tensor;
  PyErr_Clear();  // it is sparse, or in some other way not an array
  return {};
}

char* data_of(const DLTensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

// function(*arguments[:count], dtype=arguments[count]), or with no dtype if that is null.
Allocated allocate(py::handle function, PyObject* const* arguments, size_t count) {
  PyObject* keywords = arguments[count] ? torch->dtype_keyword.ptr() : nullptr;
  py::object tensor = checked(PyObject_Vectorcall(function.ptr(), arguments, count, keywords));
  void* const data = data_of(export_of(tensor.ptr()).value());
  return {std::move(tensor), data};
}

}  // namespace

void look_up_torch() { torch = new Torch; }

bool is_plain_type(PyObject* object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch->tensor) || type.is(torch->parameter);
}

std::optional<View> plain_view(PyObject* object) {
  if (!is_plain_type(object) || torch->dlpack == nullptr) return {};
  const auto get = [&](py::handle name) { return checked(PyObject_GetAttr(object, name.ptr())); };
  const auto ask = [&](py::handle method) { return checked(PyObject_CallOneArg(method.ptr(), object)); };
  if (aoti_torch_grad_mode_is_enabled() && get(torch->requires_grad).ptr() == Py_True) return {};

  // DLPack would call a sub-byte integer a byte, and knows nothing of torch's lazy negation.
  const std::optional<DType> dtype = dtype_of(get(torch->dtype).ptr());
  const std::optional<DLTensor> tensor = dtype ? export_of(object) : std::nullopt;
  if (!tensor || ask(torch->is_neg).ptr() == Py_True) return {};
  const auto [type, index] = tensor->device;
  if (type != kDLCPU && type != kDLCUDA) return {};

  const auto rank = static_cast<size_t>(tensor->ndim);
  const Device device = type == kDLCPU ? Device{} : Device{"cuda", index};
  const View view{data_of(*tensor), *dtype, device, {tensor->shape, rank}, {tensor->strides, rank}, object};
  if (!view.has_memory(PyLong_AsLongLong(ask(torch->storage_offset).ptr()))) return {};
  return view;
}

std::optional<DType> dtype_of(PyObject* object) {
  for (int i = 1; i < std::ssize(torch->dtypes); ++i) {
    if (torch->dtypes[i].ptr() == object) return DType(i);
  }
  return {};
}

Allocated empty_like(const View& like, DType dtype) {
  PyObject* arguments[] = {object_of(like), dtype == like.dtype ? nullptr : torch->dtypes[int(dtype)].ptr()};
  return allocate(torch->empty_like, arguments, 1);
}

Allocated empty_flat(const View& beside, int64_t count, DType dtype) {
  const py::int_ size(count);
  PyObject* arguments[] = {object_of(beside), size.ptr(), torch->dtypes[int(dtype)].ptr()};
  return allocate(torch->new_empty, arguments, 2);
}

}  // namespace qk::python
