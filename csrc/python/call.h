// An op's arguments, straight from a Python call.
#pragma once

#include "plan/arguments.h"
#include "python/tensors.h"
#include "torch/boxing.h"

namespace qk::python {

// It reads only values of the very types that it expects, and converts nothing. Text and tensors stay in the
// Python objects, and all else that the arguments point to is here.
template <class Arguments>
class Call {
 public:
  Arguments arguments;
  std::optional<View> out;

  // As vectorcall passes them: the values of `keywords` follow the positional ones. False if any is missing,
  // left over, or not understood.
  bool read(PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
    static constexpr plan::Signature kSignature = Arguments::kSignature;
    const Py_ssize_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
    Py_ssize_t index = 0, used = positional;
    const auto find = [&](const char* name) -> PyObject* {
      for (Py_ssize_t k = 0; k < named; ++k) {
        if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, k), name) != 0) continue;
        ++used;
        return values[positional + k];
      }
      return nullptr;
    };

    bool good = positional <= kSignature.positional;
    Arguments::fields(arguments, [&](const char* name, auto& field) {
      if (!good) return;
      PyObject* value = index < positional ? values[index] : find(name);
      good = value ? take(value, field) : index >= kSignature.required;
      ++index;
    });
    if (PyObject* value = good && kSignature.has_out ? find("out") : nullptr; value && value != Py_None) {
      good = (out = plain_view(value)).has_value();
    }
    return good && used == positional + named;
  }

 private:
  static constexpr size_t kTensors = kCountsOf<Arguments>.tensors;
  static_assert(kCountsOf<Arguments>.lists <= 1);

  static bool take(PyObject* value, bool& field) { return (field = value == Py_True) || value == Py_False; }

  static bool take(PyObject* value, int64_t& field) {
    int overflow = !PyLong_CheckExact(value);
    if (!overflow) field = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
  }

  static bool take(PyObject* value, double& field) {
    if (!PyFloat_CheckExact(value)) return false;
    field = PyFloat_AS_DOUBLE(value);
    return true;
  }

  static bool take(PyObject* value, std::string_view& field) {
    if (!PyUnicode_CheckExact(value) || !PyUnicode_IS_ASCII(value)) return false;
    field = {static_cast<const char*>(PyUnicode_DATA(value)), size_t(PyUnicode_GET_LENGTH(value))};
    return true;
  }

  static bool take(PyObject* value, DType& field) {
    return (field = dtype_of(value).value_or(DType::kNone)) != DType::kNone;
  }

  bool take(PyObject* value, Sizes& field) {
    if (!(PyTuple_Check(value) || PyList_CheckExact(value)) || Py_SIZE(value) > kMaxRank) return false;
    field = {list_, size_t(Py_SIZE(value))};
    for (size_t d = 0; d < field.size(); ++d) {
      if (!take(PySequence_Fast_ITEMS(value)[d], list_[d])) return false;
    }
    return true;
  }

  // A number stands for a tensor of one element, as it does in qk's functions. Its view has no owner.
  bool take(PyObject* value, View& field) {
    const int slot = tensors_++;
    if (const std::optional<View> view = plain_view(value)) {
      field = *view;
    } else if (take(value, floats_[slot])) {
      field = {&floats_[slot], DType::kFloat64};
    } else if (take(value, integers_[slot])) {
      field = {&integers_[slot], DType::kInt64};
    }
    return field.data != nullptr;
  }

  bool take(PyObject* value, const View*& field) {
    if (value == Py_None) return true;
    field = &views_[tensors_];
    return take(value, views_[tensors_]);
  }

  template <class T>
  bool take(PyObject* value, std::optional<T>& field) {
    return value == Py_None || take(value, field.emplace());
  }

  int tensors_ = 0;
  View views_[kTensors];
  double floats_[kTensors];
  int64_t integers_[kTensors], list_[kMaxRank];
};

}  // namespace qk::python
