// What the checks need to know of a tensor, with no torch in it.
#pragma once

#include <span>
#include <string_view>

#include "core/dtype.h"

namespace qk {

inline constexpr int kMaxRank = 64;

using Sizes = std::span<const int64_t>;

struct Device {
  std::string_view type = "cpu";
  int index = -1;

  bool operator==(const Device&) const = default;
};

// A number for each dimension, with no allocation.
class PerDim {
 public:
  explicit PerDim(int rank) : rank_(rank) {}

  int64_t& operator[](int d) { return values_[d]; }
  int64_t operator[](int d) const { return values_[d]; }
  operator Sizes() const { return {values_, static_cast<size_t>(rank_)}; }

 private:
  int rank_;
  int64_t values_[kMaxRank];
};

struct View {
  const void* data = nullptr;  // null while tracing
  DType dtype = DType::kNone;
  Device device;
  Sizes sizes, strides;
  const void* owner = nullptr;  // the caller's own object for the tensor, which no check looks at

  int rank() const { return static_cast<int>(sizes.size()); }
  int64_t size() const;
  bool on_host() const { return device.type == "cpu"; }
  bool readable() const { return data != nullptr && on_host(); }
  // Sharded training frees a parameter's storage and keeps its shape, and autograd makes zeros that have no
  // storage. The address of a view of either is just its offset.
  bool has_memory(int64_t storage_offset) const {
    return data != nullptr && reinterpret_cast<intptr_t>(data) != storage_offset * size_of(dtype);
  }

  // Whether the elements fill a block of memory, in any order of the dimensions.
  bool dense() const;
  // False only if no two elements share an address.
  bool may_overlap_itself() const;
  // False only if no address is in both.
  bool may_overlap(const View& other) const;
  // The dimensions of the result, outermost first: this view's own order if it is dense, else row-major.
  PerDim result_order() const;
  PerDim result_strides() const;
  // Whether these strides put every element where this view's do.
  bool has_layout(Sizes other_strides) const;
};

// Of a dense tensor whose dimensions lie in this order, outermost first.
PerDim dense_strides(Sizes sizes, const PerDim& order);
PerDim contiguous_strides(Sizes sizes);

}  // namespace qk
