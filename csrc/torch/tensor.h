// An owned tensor handle from LibTorch's stable C interface, with its View read once.
#pragma once

#include <torch/csrc/stable/library.h>

#include <utility>

#include "plan/view.h"

namespace qk {

DType dtype_from_code(int32_t code);

class Tensor {
 public:
  Tensor() = default;  // absent
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {}
  Tensor(Tensor&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Tensor& operator=(Tensor&& other) noexcept {
    std::swap(handle_, other.handle_);
    view_ = other.view_ = {};  // a view names its owner
    return *this;
  }
  ~Tensor() {
    if (handle_ != nullptr) aoti_torch_delete_tensor_object(handle_);
  }

  explicit operator bool() const { return handle_ != nullptr; }
  void adopt(AtenTensorHandle handle) { handle_ = handle; }  // while absent
  AtenTensorHandle release() { return std::exchange(handle_, nullptr); }

  const View& view() const {
    if (view_.dtype == DType::kNone) read_view();
    return view_;
  }
  const View* optional_view() const { return *this ? &view() : nullptr; }
  void* mutable_data() const;

  static Tensor allocate(Sizes sizes, Sizes strides, DType dtype, Device device);
  // New tensors, on this one's device.
  Tensor empty(Sizes sizes, Sizes strides, DType dtype) const;
  Tensor copy_with_strides(Sizes strides) const;
  Tensor copy_to_host() const;

  void copy_from(const Tensor& source) const;
  void fill(double value) const;
  void zero() const;

 private:
  void read_view() const;

  AtenTensorHandle handle_ = nullptr;
  mutable View view_;
};

}  // namespace qk
