// Turns a C++ function into a kernel on the stable ABI's stack.
//
// TORCH_BOX would do this, but its std::string conversion leaks a string on each call (torch 2.11 to 2.13 at
// least), and it allocates for every tensor. Here each argument is owned by a small handle.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "torch/tensor.h"

namespace qk {

class String {
 public:
  explicit String(StringHandle handle = nullptr) : handle_(handle) {}
  String(String&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  ~String() {
    if (handle_ != nullptr) torch_delete_string(handle_);
  }

  operator std::string_view() const {
    const char* data;
    size_t length;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle_, &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle_, &length));
    return {data, length};
  }

 private:
  StringHandle handle_;
};

// An optional tensor argument. Where there is none, the Tensor is absent.
struct MaybeTensor : Tensor {
  using Tensor::Tensor;
};

// Where a result is to go. Where there is none, the op allocates.
struct Out : Tensor {
  using Tensor::Tensor;
};

namespace boxing {

using torch::stable::detail::to;

template <class T>
inline constexpr bool kIsOptional = false;
template <class T>
inline constexpr bool kIsOptional<std::optional<T>> = true;

template <class T>
T unbox(StableIValue value) {
  if constexpr (std::is_same_v<T, MaybeTensor>) {
    return T(to<std::optional<AtenTensorHandle>>(value).value_or(nullptr));
  } else if constexpr (std::is_base_of_v<Tensor, T>) {
    return T(to<AtenTensorHandle>(value));
  } else if constexpr (std::is_same_v<T, String>) {
    return String(to<StringHandle>(value));
  } else if constexpr (std::is_same_v<T, DType>) {
    return dtype_from_code(to<int32_t>(value));
  } else if constexpr (kIsOptional<T>) {
    const auto inner = to<std::optional<StableIValue>>(value);
    return inner ? T(unbox<typename T::value_type>(*inner)) : std::nullopt;
  } else {
    return to<T>(value);
  }
}

inline void box(StableIValue* stack, Tensor result) {
  *stack = torch::stable::detail::from(result.release());
}

template <size_t kCount>
void box(StableIValue* stack, std::array<Tensor, kCount> results) {
  for (Tensor& result : results) box(stack++, std::move(result));
}

template <class... Arguments>
std::tuple<Arguments...> unbox_all(const StableIValue* stack) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::tuple<Arguments...>(unbox<Arguments>(stack[kIndex])...);
  }(std::index_sequence_for<Arguments...>{});
}

template <class Result, class... Arguments>
Result call(const StableIValue* stack, Result (*function)(const Arguments&...)) {
  return std::apply(function, unbox_all<Arguments...>(stack));
}

// The same for a function that takes an Out first, called without one.
template <class... Arguments>
Tensor call_allocating(const StableIValue* stack, Tensor (*function)(const Out&, const Arguments&...)) {
  return std::apply([&](const Arguments&... arguments) { return function(Out(), arguments...); },
                    unbox_all<Arguments...>(stack));
}

}  // namespace boxing

template <auto kFunction>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  boxing::box(stack, boxing::call(stack, kFunction));
}
template <auto kFunction>
void boxed_void(StableIValue* stack, uint64_t, uint64_t) {
  boxing::call(stack, kFunction);
}

// One function with an Out serves two schemas: op(...) -> Tensor by this, and _op_out(out, ...) by
// boxed_void.
template <auto kFunction>
void boxed_allocating(StableIValue* stack, uint64_t, uint64_t) {
  boxing::box(stack, boxing::call_allocating(stack, kFunction));
}

}  // namespace qk
