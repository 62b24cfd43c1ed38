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
  py::object is_neg = tensor.attr("is_neg");
  py::object requires_grad = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("requires_grad"));
  py::tuple dtype_keyword =
      py::make_tuple(py::reinterpret_steal<py::object>(PyUnicode_InternFromString("dtype")));
  py::object dtypes[int(DType::kFloat64) + 1];
  const DLPackExchangeAPI* dlpack = tensor.attr("__dlpack_c_exchange_api__").cast<py::capsule>();

  Torch() {
    for (int i = 1; i < std::ssize(dtypes); ++i)
      dtypes[i] = module.attr(py::cast(name_of(DType(i), kDTypes)));
    if (dlpack->header.version.major != DLPACK_MAJOR_VERSION) dlpack = nullptr;
  }
};

const Torch* torch = nullptr;

DType dtype_of(DLDataType type) {
  const auto by_width = [&](DType byte, DType two, DType four, DType eight) {
    return type.bits == 8    ? byte
           : type.bits == 16 ? two
           : type.bits == 32 ? four
           : type.bits == 64 ? eight
                             : DType::kOther;
  };
  using enum DType;
  if (type.code == kDLFloat) return by_width(kOther, kFloat16, kFloat32, kFloat64);
  if (type.code == kDLInt) return by_width(kInt8, kInt16, kInt32, kInt64);
  if (type.code == kDLUInt) return by_width(kUInt8, kUInt16, kUInt32, kUInt64);
  return type.code == kDLBfloat ? kBFloat16 : kOther;
}

std::optional<View> view_of(PyObject* object) {
  DLTensor tensor;
  if (torch->dlpack->dltensor_from_py_object_no_sync(object, &tensor) != 0) {
    PyErr_Clear();  // it is sparse, or in some other way not an array
    return {};
  }
  if (tensor.device.device_type != kDLCPU || tensor.data == nullptr) return {};
  const auto rank = static_cast<size_t>(tensor.ndim);
  return View{.data = static_cast<char*>(tensor.data) + tensor.byte_offset,
              .dtype = dtype_of(tensor.dtype),
              .sizes = {tensor.shape, rank},
              .strides = {tensor.strides, rank},
              .owner = object};
}

// function(*arguments[:count], dtype=arguments[count]), or with no dtype if that is null.
Allocated allocate(py::handle function, PyObject* const* arguments, size_t count) {
  PyObject* keywords = arguments[count] ? torch->dtype_keyword.ptr() : nullptr;
  py::object tensor = checked(PyObject_Vectorcall(function.ptr(), arguments, count, keywords));
  const std::optional<View> view = view_of(tensor.ptr());
  return {std::move(tensor), view ? const_cast<void*>(view->data) : nullptr};
}

}  // namespace

void look_up_torch() { torch = new Torch; }

bool is_plain_type(PyObject* object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch->tensor) || type.is(torch->parameter);
}

std::optional<View> plain_view(PyObject* object) {
  if (!is_plain_type(object) || torch->dlpack == nullptr) return {};
  const std::optional<View> view = view_of(object);
  if (!view || checked(PyObject_CallOneArg(torch->is_neg.ptr(), object)).is(py::bool_(true))) return {};
  const bool is_followed = aoti_torch_grad_mode_is_enabled() &&
                           checked(PyObject_GetAttr(object, torch->requires_grad.ptr())).is(py::bool_(true));
  return is_followed ? std::nullopt : view;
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

Allocated empty_words(const View& beside, int64_t count) {
  const py::int_ size(count);
  PyObject* arguments[] = {object_of(beside), size.ptr(), torch->dtypes[int(DType::kInt32)].ptr()};
  return allocate(torch->new_empty, arguments, 2);
}

}  // namespace qk::python
