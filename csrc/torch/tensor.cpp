#include "torch/tensor.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <algorithm>

namespace qk {
namespace {

struct DTypeCode {
  DType dtype;
  int32_t code;
};

const DTypeCode kDTypeCodes[] = {
    {DType::kFloat32, aoti_torch_dtype_float32()},
    {DType::kInt32, aoti_torch_dtype_int32()},
    {DType::kInt8, aoti_torch_dtype_int8()},
    {DType::kUInt8, aoti_torch_dtype_uint8()},
    {DType::kInt64, aoti_torch_dtype_int64()},
    {DType::kFloat64, aoti_torch_dtype_float64()},
    {DType::kBFloat16, aoti_torch_dtype_bfloat16()},
    {DType::kFloat16, aoti_torch_dtype_float16()},
    {DType::kInt16, aoti_torch_dtype_int16()},
    {DType::kUInt16, aoti_torch_dtype_uint16()},
    {DType::kUInt32, aoti_torch_dtype_uint32()},
    {DType::kUInt64, aoti_torch_dtype_uint64()},
    {DType::kBool, aoti_torch_dtype_bool()},
    {DType::kComplex64, aoti_torch_dtype_complex64()},
    {DType::kComplex128, aoti_torch_dtype_complex128()},
    {DType::kFloat8E4M3, aoti_torch_dtype_float8_e4m3fn()},
    {DType::kFloat8E5M2, aoti_torch_dtype_float8_e5m2()},
    {DType::kFloat8E8M0, torch_dtype_float8_e8m0fnu()},
};

const int32_t kCpu = aoti_torch_device_type_cpu();
const int32_t kCuda = aoti_torch_device_type_cuda();

}  // namespace

Tensor Tensor::allocate(Sizes sizes, Sizes strides, DType dtype, Device device) {
  const int32_t code = std::ranges::find(kDTypeCodes, dtype, &DTypeCode::dtype)->code;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), code,
                               device.type == "cpu" ? kCpu : kCuda, device.index, &handle) != TORCH_SUCCESS) {
    // The C interface logs its exception and keeps it. Batch-size finders look for the closing words.
    const int64_t bytes = View{.sizes = sizes}.size() * size_of(dtype);
    throw std::runtime_error("qk: could not allocate " + std::to_string(bytes) +
                             " bytes; torch has logged why. Most likely: " +
                             (device.type == "cpu" ? "CPU" : "CUDA") + " out of memory.");
  }
  return Tensor(handle);
}

DType dtype_from_code(int32_t code) {
  const auto found = std::ranges::find(kDTypeCodes, code, &DTypeCode::code);
  return found == std::end(kDTypeCodes) ? DType::kOther : found->dtype;
}

void Tensor::read_view() const {
  bool defined;
  TORCH_ERROR_CODE_CHECK(aoti_torch_is_defined(handle_, &defined));
  if (!defined) throw std::runtime_error("qk: an argument is None, but must be a tensor");
  int64_t rank, offset, *sizes, *strides;
  int32_t dtype, device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(handle_, &rank));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(handle_, &sizes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(handle_, &strides));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(handle_, &offset));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle_, &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle_, &device_type));
  TORCH_ERROR_CODE_CHECK(torch_get_const_data_ptr(handle_, &view_.data));
  if (device_type != kCpu) {
    view_.device.type = device_type == kCuda ? "cuda" : "another device";
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle_, &view_.device.index));
  }
  view_.sizes = {sizes, static_cast<size_t>(rank)};
  view_.strides = {strides, static_cast<size_t>(rank)};
  view_.dtype = dtype_from_code(dtype);
  view_.owner = this;
  if (!view_.has_memory(offset) && view_.size() > 0) {
    throw std::runtime_error("qk: a tensor has elements but no memory");
  }
}

void* Tensor::mutable_data() const {
  void* data;
  TORCH_ERROR_CODE_CHECK(torch_get_mutable_data_ptr(handle_, &data));
  return data;
}

Tensor Tensor::empty(Sizes sizes, Sizes strides, DType dtype) const {
  return allocate(sizes, strides, dtype, view().device);
}

Tensor Tensor::copy_with_strides(Sizes strides) const {
  Tensor copy = empty(view().sizes, strides, view().dtype);
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::copy_to_host() const {
  Tensor copy = allocate(view().sizes, view().result_strides(), view().dtype, Device{});
  copy.copy_from(*this);
  return copy;
}

void Tensor::copy_from(const Tensor& source) const {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(handle_, source.handle_, 0));
}

void Tensor::fill(double value) const {
  TORCH_ERROR_CODE_CHECK(aoti_torch_aten_fill__Scalar(handle_, value));
}

void Tensor::zero() const { TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(handle_)); }

}  // namespace qk
