// The CUDA back end, on torch's current stream. It is a library of its own because it needs libtorch_cuda.

#include <cuda_runtime_api.h>

#include <memory>

#include "cuda/run.h"
#include "torch/backend.h"

namespace qk {
namespace {

auto guard_device(int index) {
  CUDAGuardHandle guard;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(index, &guard));
  return std::unique_ptr<CUDAGuardOpaque, decltype(&aoti_torch_delete_cuda_guard)>(
      guard, aoti_torch_delete_cuda_guard);
}

cuda::Stream current_stream(Device device) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &stream));
  return static_cast<cuda::Stream>(stream);
}

}  // namespace

void launch(const Job& job, Device device, int64_t) {
  const auto guard = guard_device(device.index);

  // torch's allocator will not reuse this on the stream until the kernels queued here have run.
  const int64_t bytes[] = {cuda::workspace_bytes(job)}, strides[] = {1};
  const Tensor workspace = bytes[0] > 0 ? Tensor::allocate(bytes, strides, DType::kUInt8, device) : Tensor();
  cuda::run(job, workspace ? workspace.mutable_data() : nullptr, current_stream(device));
}

bool finds_tensor_scale(const Job&) { return false; }

bool is_capturing(Device device) {
  const auto guard = guard_device(device.index);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(current_stream(device), &status);  // the launch reports any error
  return status != cudaStreamCaptureStatusNone;
}

// For the shortcuts, which are in the other library.
extern "C" [[gnu::visibility("default")]] void qk_launch(const Job& job, Device device, int64_t fresh_bytes) {
  launch(job, device, fresh_bytes);
}

STABLE_TORCH_LIBRARY_IMPL(qk, CUDA, library) { register_kernels(library); }

}  // namespace qk
