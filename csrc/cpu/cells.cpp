#include "cpu/cells.h"

#include <algorithm>

namespace qk::cpu {

Cells::Cells(const Job& job) : params_(job.params), run_(1), row_(1), per_row_(1), depth_(job.nest.depth) {
  std::copy_n(job.nest.loops, depth_, loops_);
  Loop& inner = loops_[depth_ - 1];
  run_ = inner.shared();
  if (run_ == 1) return;
  row_ = inner.extent;
  per_row_ = inner.extent = ceil_div(row_, run_);
  std::ranges::fill(inner.block, 1);
  if (per_row_ == 1 && depth_ > 1) --depth_;
}

// Calls visit(cell, length, offset, stride) for stretches along which the parameter has a fixed stride.
template <class Visitor>
void Cells::for_each_line(int p, int64_t first, int count, Visitor visit) const {
  if (std::all_of(loops_, loops_ + depth_, [&](const Loop& loop) { return loop.stride[p] == 0; })) {
    return visit(0, count, 0, 0);
  }
  int64_t index[Nest::kMaxDepth];
  for (int d = depth_ - 1; d >= 0; --d) {
    index[d] = first % loops_[d].extent;
    first /= loops_[d].extent;
  }
  const Loop& inner = loops_[depth_ - 1];
  int64_t& column = index[depth_ - 1];
  for (int cell = 0; cell < count;) {
    int64_t offset = 0;
    for (int d = 0; d < depth_; ++d) {
      const int64_t block = loops_[d].block[p];
      offset += (block == 1 ? index[d] : index[d] / block) * loops_[d].stride[p];
    }
    const bool blocked = inner.block[p] > 1;
    int64_t length = std::min<int64_t>(count - cell, inner.extent - column);
    if (blocked) length = std::min(length, inner.block[p] - column % inner.block[p]);
    visit(cell, static_cast<int>(length), offset, blocked ? 0 : inner.stride[p]);

    cell += static_cast<int>(length);
    column += length;
    for (int d = depth_ - 1; d >= 0 && index[d] == loops_[d].extent; --d) {
      index[d] = 0;
      if (d > 0) ++index[d - 1];
    }
  }
}

template <class T>
const T* Cells::gather(int p, int64_t first, int count, T* room) const {
  const Parameter& param = params_[p];
  if (param.data == nullptr) return std::fill_n(room, count, parameter_cast<T>(param.constant)) - count;
  return visit_dtype(param.dtype, [&]<class Stored>(Stored) -> const T* {
    if constexpr (std::is_same_v<Stored, T>) {
      const Loop& only = loops_[0];
      if (depth_ == 1 && only.stride[p] == 1 && only.block[p] == 1 && first + count <= only.extent) {
        return static_cast<const T*>(param.data) + first;
      }
    }
    for_each_line(p, first, count, [&](int cell, int length, int64_t offset, int64_t stride) {
      const Stored* from = static_cast<const Stored*>(param.data) + offset;
      T* to = room + cell;
      if (stride == 0) {
        std::fill_n(to, length, parameter_cast<T>(*from));
      } else if (stride == 1) {
        for (int i = 0; i < length; ++i) to[i] = parameter_cast<T>(from[i]);
      } else {
        for (int i = 0; i < length; ++i) to[i] = parameter_cast<T>(from[i * stride]);
      }
    });
    return room;
  });
}

template const float* Cells::gather(int, int64_t, int, float*) const;
template const double* Cells::gather(int, int64_t, int, double*) const;
template const int32_t* Cells::gather(int, int64_t, int, int32_t*) const;
template const int64_t* Cells::gather(int, int64_t, int, int64_t*) const;

void Cells::locate(int p, int64_t first, int count, int64_t* offsets) const {
  for_each_line(p, first, count, [&](int cell, int length, int64_t offset, int64_t stride) {
    for (int i = 0; i < length; ++i) offsets[cell + i] = offset + i * stride;
  });
}

}  // namespace qk::cpu
