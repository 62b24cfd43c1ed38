// Takes an op's arguments from the stable ABI's stack, and puts its results there.
//
// TORCH_BOX would do this, but its std::string conversion leaks a string on each call (torch 2.11 to 2.13 at
// least), and it allocates for every tensor. Here each argument is owned by a small handle.
#pragma once

#include <array>
#include <vector>

#include "plan/arguments.h"
#include "torch/tensor.h"

namespace qk {

class String {
 public:
  String() = default;
  String(const String&) = delete;
  ~String() {
    if (handle_ != nullptr) torch_delete_string(handle_);
  }

  // The text lasts as long as this.
  std::string_view adopt(StringHandle handle) {
    handle_ = handle;
    const char* data;
    size_t length;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle_, &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle_, &length));
    return {data, length};
  }

 private:
  StringHandle handle_ = nullptr;
};

template <class T>
inline constexpr bool kIsTensor = std::is_base_of_v<View, T> || std::is_same_v<T, const View*>;
template <class T>
inline constexpr bool kIsString = std::is_convertible_v<T, plan::Name>;
template <class T>
inline constexpr bool kIsList = std::is_convertible_v<T, std::optional<Sizes>>;

struct Counts {
  size_t tensors = 0, strings = 0, lists = 0;
};

template <class Arguments>
inline constexpr Counts kCountsOf = [] {
  Counts counts;
  const Arguments defaults{};
  Arguments::fields(defaults, [&]<class T>(std::string_view, const T&) {
    counts.tensors += kIsTensor<T>;
    counts.strings += kIsString<T>;
    counts.lists += kIsList<T>;
  });
  return counts;
}();

// An op's arguments, and the owner of all that they point to.
template <class Arguments>
class Unboxed {
 public:
  explicit Unboxed(const StableIValue* stack) {
    Arguments::fields(arguments_, [&](std::string_view, auto& field) { take(*stack++, field); });
    // Reading a tensor can throw, so it waits until nothing on the stack lacks an owner.
    const Tensor* tensor = tensors_.data();
    Arguments::fields(arguments_, [&]<class T>(std::string_view, T& field) {
      if constexpr (std::is_base_of_v<View, T>) field = T{(tensor++)->view()};
      if constexpr (std::is_same_v<T, const View*>) field = (tensor++)->optional_view();
    });
  }
  Unboxed(const Unboxed&) = delete;

  const Arguments& arguments() const { return arguments_; }

 private:
  template <class T>
  void take(StableIValue value, std::optional<T>& field) {
    if (const auto inner = torch::stable::detail::to<std::optional<StableIValue>>(value)) {
      take(*inner, field.emplace());
    }
  }

  template <class T>
  void take(StableIValue value, T& field) {
    using torch::stable::detail::to;
    if constexpr (std::is_same_v<T, const View*>) {
      tensors_[tensor_count_++].adopt(to<std::optional<AtenTensorHandle>>(value).value_or(nullptr));
    } else if constexpr (kIsTensor<T>) {
      tensors_[tensor_count_++].adopt(to<AtenTensorHandle>(value));
    } else if constexpr (kIsString<T>) {
      field = strings_[string_count_++].adopt(to<StringHandle>(value));
    } else if constexpr (kIsList<T>) {
      field = T{Sizes(lists_[list_count_++] = to<std::vector<int64_t>>(value))};
    } else if constexpr (std::is_same_v<T, DType>) {
      field = dtype_from_code(to<int32_t>(value));
    } else {
      field = to<T>(value);
    }
  }

  static constexpr Counts kCounts = kCountsOf<Arguments>;

  Arguments arguments_;
  std::array<Tensor, kCounts.tensors> tensors_;
  std::array<String, kCounts.strings> strings_;
  std::array<std::vector<int64_t>, kCounts.lists> lists_;
  size_t tensor_count_ = 0, string_count_ = 0, list_count_ = 0;
};

// A tensor argument, which is null if it is optional and absent.
inline const View* view_of(const View& argument) { return &argument; }
inline const View* view_of(const View* argument) { return argument; }

// Those of an op that has `out`: its input, and then its parameters.
template <class Arguments>
std::array<const View*, 1 + kMaxParams> tensor_arguments(const Arguments& arguments) {
  std::array<const View*, 1 + kMaxParams> views{};
  size_t count = 0;
  Arguments::fields(arguments, [&]<class T>(std::string_view, const T& field) {
    if constexpr (kIsTensor<T>) views.at(count++) = view_of(field);
  });
  return views;
}

// The tensor behind an argument of an Unboxed.
inline const Tensor& tensor_of(const View& argument) { return *static_cast<const Tensor*>(argument.owner); }

inline void box(StableIValue* stack, Tensor result) {
  *stack = torch::stable::detail::from(result.release());
}

template <size_t kCount>
void box(StableIValue* stack, std::array<Tensor, kCount> results) {
  for (Tensor& result : results) box(stack++, std::move(result));
}

}  // namespace qk
