// What a CUDA graph cannot replay. A launch takes the values of CPU tensors with it, and cannot wait.
#pragma once

#include <string>

#include "torch/backend.h"
#include "torch/boxing.h"

namespace qk {

template <class Arguments>
void warn_of_frozen_values(const Arguments& arguments) {
  const View* input = nullptr;
  Arguments::fields(arguments, [&]<class T>(std::string_view name, const T& field) {
    if constexpr (kIsTensor<T>) {
      const View* view = view_of(field);
      if (input == nullptr) input = view;
      if (input->on_host() || view == nullptr || !view->on_host() || !is_capturing(input->device)) return;
      const std::string_view op = Arguments::kSignature.name;
      const std::string message = "qk." + std::string(op.substr(op.starts_with('_'))) + ": " +
                                  std::string(name) +
                                  " is on the CPU, so the CUDA graph will replay the value that it has now. "
                                  "Move it to the GPU";
      aoti_torch_warn(__func__, __FILE__, __LINE__, message.c_str());
    }
  });
}

inline void expect_may_wait(Device device) {
  if (!is_capturing(device)) return;
  throw std::runtime_error("qk: overflow='raise' waits for the GPU, so a CUDA graph cannot capture it");
}

}  // namespace qk
