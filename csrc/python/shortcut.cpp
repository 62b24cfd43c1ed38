// Calls without torch's dispatcher, which takes several times as long as a small kernel.
//
// A shortcut takes only the calls for which torch/ops.cpp would do no more than plan, allocate and launch. It
// passes any other on, untouched. That includes a bad call, so each error still has one source.

#include "python/shortcut.h"

#include <array>

#include "plan/result.h"
#include "python/call.h"
#include "torch/backend.h"
#include "torch/boxing.h"

namespace py = pybind11;

namespace qk::python {
namespace {

constexpr int64_t kMostOut = 1 << 20;  // elements. A larger `out` may be written around the cache.

bool allowed = true;
decltype(&launch) launch_on_gpu = nullptr;  // while the CUDA kernels are in use

struct Hooks {
  py::object fallback, find_watchers, mark_changed;
  bool overwrites;  // nothing else holds the input, so the result takes its place
  py::object
      watchers;  // found at first use: pairs of a function, and what it gives while nothing is watching

  bool is_watched() {
    if (!watchers) watchers = py::tuple(find_watchers());
    for (const py::handle pair : py::reinterpret_borrow<py::tuple>(watchers)) {
      const py::object answer = checked(PyObject_CallNoArgs(PyTuple_GET_ITEM(pair.ptr(), 0)));
      if (!answer.is(py::handle(PyTuple_GET_ITEM(pair.ptr(), 1)))) return true;
    }
    return false;
  }
};

const View& input_of(const auto& a) {
  if constexpr (requires { a.x; }) {
    return a.x;
  } else {
    return a.grad;
  }
}

// The results that follow an op's first.
struct Extras {
  std::array<py::object, 3> tensors;
  int count = 0;

  template <class T>
  T* add(const View& x, int64_t size, DType dtype) {
    Allocated flat = empty_flat(x, size, dtype);
    tensors[count++] = std::move(flat.tensor);
    return size > 0 ? static_cast<T*>(flat.data) : nullptr;
  }
  uint32_t* add_mask(const View& x, bool wanted = true) {
    return add<uint32_t>(x, wanted ? ceil_div(x.size(), kMaskBits) : 0, DType::kInt32);
  }
};

// Gives the job the memory that only its op has.
template <class Arguments>
Extras complete(Job& job, const Arguments& a) {
  const auto address = [](const View& view) { return const_cast<void*>(view.data); };
  Streams& s = job.streams;
  Extras extras;
  if constexpr (std::is_same_v<Arguments, plan::FakeQuantWithMaskArguments>) s.mask = extras.add_mask(a.x);
  if constexpr (std::is_base_of_v<plan::ObserveFakeQuantArguments, Arguments>) {
    job.observation.state = a.state(address);
    s.mask = extras.add_mask(a.x, a.with_mask);
  }
  if constexpr (std::is_same_v<Arguments, plan::ObserveWithCodesArguments>) {
    s.codes = extras.add<uint8_t>(a.x, job.size, DType::kUInt8);
    s.has_code = extras.add_mask(a.x);
  }
  if constexpr (std::is_same_v<Arguments, plan::FoldGradientsArguments>) {
    s.second = a.weight.data;
    job.rows.gain_gradient = extras.add<float>(a.grad, job.rows.count, DType::kFloat32);
  }
  if constexpr (requires { a.mask; }) {
    if (const View* mask = view_of(a.mask)) s.mask = static_cast<uint32_t*>(address(*mask));
  }
  if constexpr (requires { a.has_code; }) s.mask = static_cast<uint32_t*>(address(a.has_code));
  return extras;
}

// Whether nothing has to be copied, before the kernel or after it.
template <class Arguments>
bool is_simple(const Call<Arguments>& call) {
  const View& x = input_of(call.arguments);
  if (x.owner == nullptr || x.rank() > kMaxRank || x.size() == 0) return false;
  if constexpr (requires { call.arguments.strides; }) {
    if (!std::ranges::equal(x.strides, call.arguments.strides)) return false;
  }
  if constexpr (requires { call.arguments.weight; }) {
    if (!std::ranges::equal(call.arguments.weight.strides, call.arguments.strides)) return false;
  }
  return x.dense() &&
         (!call.out || (x.size() <= kMostOut && std::ranges::equal(x.strides, call.out->strides)));
}

// The dispatcher's kernel has a warning for a CPU tensor that a CUDA graph would freeze.
template <class Arguments>
bool is_on_one_device(const Arguments& a) {
  bool same = input_of(a).on_host() || launch_on_gpu;
  Arguments::fields(a, [&]<class T>(std::string_view, const T& field) {
    if constexpr (kIsTensor<T>) {
      if (const View* view = view_of(field); view && view->owner) same &= view->device == input_of(a).device;
    }
  });
  return same;
}

// Null if the call is not one to take.
template <class Arguments>
py::object run(const Call<Arguments>& call, const Hooks& hooks) {
  const Arguments& a = call.arguments;
  const View& x = input_of(a);
  Job job = plan::make_job(a);
  if (job.options.overflow == Overflow::kRaise || is_float8(job.result_dtype())) return {};
  job.streams.x = x.data;

  if constexpr (Arguments::kSignature.has_out) {
    if (call.out) plan::expect_out(Arguments::kSignature.name, job, *call.out, tensor_arguments(a));
  }
  const bool in_place = hooks.overwrites && size_of(job.streams.out_dtype) == size_of(x.dtype);
  const View* given = call.out ? &*call.out : in_place ? &x : nullptr;
  Allocated result =
      given ? Allocated{py::reinterpret_borrow<py::object>(object_of(*given)), const_cast<void*>(given->data)}
            : empty_like(x, job.op == Op::kStraightThrough ? x.dtype : job.streams.out_dtype);
  job.streams.out = result.data;
  Extras extras = complete(job, a);
  try {
    const py::gil_scoped_release released;
    (x.on_host() ? launch : launch_on_gpu)(job, x.device,
                                           given ? 0 : job.size * size_of(job.streams.out_dtype));
  } catch (const std::runtime_error& error) {  // the job may have begun, so the fallback must not repeat it
    PyErr_SetString(PyExc_RuntimeError, error.what());
    throw py::error_already_set();
  }
  if (call.out) hooks.mark_changed(result.tensor);
  if (extras.count == 0) return std::move(result.tensor);
  py::tuple results(1 + extras.count);
  for (int i = 0; i <= extras.count; ++i) results[i] = i == 0 ? result.tensor : extras.tensors[i - 1];
  return results;
}

template <class Arguments>
PyObject* enter(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
  Hooks& hooks = *static_cast<Hooks*>(PyCapsule_GetPointer(self, nullptr));
  try {
    if (Call<Arguments> call; allowed && positional > 0 && is_plain_type(values[0]) && !hooks.is_watched() &&
                              call.read(values, positional, keywords) && is_simple(call) &&
                              is_on_one_device(call.arguments)) {
      if (py::object results = run(call, hooks)) return results.release().ptr();
    }
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::runtime_error&) {
    // The planner has refused the call, and nothing has been written.
  }
  return PyObject_Vectorcall(hooks.fallback.ptr(), values, positional, keywords);
}

template <class... Arguments>
py::object make_shortcut(TypeList<Arguments...>, std::string_view op, Hooks hooks) {
  static PyMethodDef methods[] = {{Arguments::kSignature.name.data(),
                                   reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(enter<Arguments>)),
                                   METH_FASTCALL | METH_KEYWORDS}...};
  for (PyMethodDef& method : methods) {
    if (method.ml_name != op) continue;
    const py::capsule self(new Hooks(std::move(hooks)), [](void* own) { delete static_cast<Hooks*>(own); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
  }
  throw py::key_error("qk." + std::string(op) + " has no shortcut");
}

using Shortcuts =
    TypeList<plan::RequantArguments, plan::RequantFixedArguments, plan::QuantArguments,
             plan::DequantArguments, plan::FakeQuantArguments, plan::GatedFakeQuantArguments,
             plan::FakeQuantWithMaskArguments, plan::StraightThroughArguments, plan::FoldGradientsArguments,
             plan::ObserveFakeQuantArguments, plan::ObserveWithCodesArguments, plan::DecodeArguments>;

}  // namespace

void bind_shortcuts(py::module_& module) {
  look_up_torch();
  module.def("allow_shortcuts", [](bool now) { allowed = now; });
  module.def("allow_gpu_shortcuts",
             [](uintptr_t at) { launch_on_gpu = reinterpret_cast<decltype(&launch)>(at); });
  module.def("shortcut", [](std::string_view op, py::object fallback, py::object find_watchers,
                            py::object mark_changed, bool overwrites) {
    return make_shortcut(Shortcuts{}, op, {fallback, find_watchers, mark_changed, overwrites});
  });
}

}  // namespace qk::python
