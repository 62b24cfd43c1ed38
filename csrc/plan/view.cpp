#include "plan/view.h"

#include <algorithm>

namespace qk {
namespace {

PerDim row_major_order(int rank) {
  PerDim order(rank);
  for (int d = 0; d < rank; ++d) order[d] = d;
  return order;
}

// An insertion sort, since the dimensions are few and mostly in order.
PerDim order_by_stride(const View& view) {
  PerDim order = row_major_order(view.rank());
  for (int i = 1; i < view.rank(); ++i) {
    for (int j = i; j > 0 && view.strides[order[j - 1]] < view.strides[order[j]]; --j) {
      std::swap(order[j - 1], order[j]);
    }
  }
  return order;
}

struct Bytes {
  uintptr_t begin, end;
};

Bytes bytes_of(const View& view) {
  int64_t last = 0;
  for (int d = 0; d < view.rank(); ++d) last += (view.sizes[d] - 1) * view.strides[d];
  const uintptr_t begin = reinterpret_cast<uintptr_t>(view.data);
  return {begin, begin + (last + 1) * size_of(view.dtype)};
}

}  // namespace

int64_t View::size() const {
  if (std::ranges::find(sizes, 0) != sizes.end()) return 0;  // the others might overflow
  int64_t product = 1;
  for (const int64_t extent : sizes) product *= extent;
  return product;
}

bool View::dense() const {
  if (size() == 0) return true;
  const PerDim order = order_by_stride(*this);
  int64_t expected = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    const int64_t d = order[i];
    if (sizes[d] > 1 && strides[d] != expected) return false;
    expected *= sizes[d];
  }
  return true;
}

bool View::may_overlap_itself() const {
  if (size() == 0) return false;
  const PerDim order = order_by_stride(*this);
  int64_t reach = 0;
  for (int i = rank() - 1; i >= 0; --i) {
    const int64_t d = order[i];
    if (sizes[d] > 1 && strides[d] <= reach) return true;
    reach += (sizes[d] - 1) * strides[d];
  }
  return false;
}

bool View::may_overlap(const View& other) const {
  if (data == nullptr || other.data == nullptr || size() == 0 || other.size() == 0) return false;
  const Bytes ours = bytes_of(*this), theirs = bytes_of(other);
  return ours.begin < theirs.end && theirs.begin < ours.end && device == other.device;
}

PerDim View::result_order() const { return dense() ? order_by_stride(*this) : row_major_order(rank()); }

PerDim View::result_strides() const {
  if (!dense()) return contiguous_strides(sizes);
  PerDim result(rank());
  for (int d = 0; d < rank(); ++d) result[d] = strides[d];
  return result;
}

bool View::has_layout(Sizes other_strides) const {
  for (int d = 0; d < rank(); ++d) {
    if (sizes[d] > 1 && strides[d] != other_strides[d]) return size() == 0;
  }
  return true;
}

PerDim dense_strides(Sizes sizes, const PerDim& order) {
  const int rank = static_cast<int>(sizes.size());
  PerDim strides(rank);
  int64_t stride = 1;
  for (int i = rank - 1; i >= 0; stride *= std::max<int64_t>(sizes[order[i--]], 1))
    strides[order[i]] = stride;
  return strides;
}

PerDim contiguous_strides(Sizes sizes) {
  return dense_strides(sizes, row_major_order(static_cast<int>(sizes.size())));
}

}  // namespace qk
