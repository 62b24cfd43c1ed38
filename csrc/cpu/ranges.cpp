#include "cpu/ranges.h"

#include <algorithm>

#include "cpu/isa.h"

namespace qk::cpu {
namespace {

constexpr int64_t kLeastWidth = 128;  // narrower rows are set side by side, to fill the vectors

const RangeKernels& kernels() { return *active_isa().ranges; }

}  // namespace

Ranges::Ranges(int64_t groups) : groups_(groups), ends_(2 * groups, Range<float>::empty().min) {
  std::fill_n(from(0).max, groups, Range<float>::empty().max);
}

void Ranges::merge(int64_t group, const Ranges& other, int64_t other_group) {
  const auto [min, max] = from(group);
  *min = std::min(*min, other.ends().min[other_group]);
  *max = std::max(*max, other.ends().max[other_group]);
}

void Ranges::merge(const Ranges& other) {
  for (int64_t group = 0; group < groups_; ++group) merge(group, other, group);
}

void Ranges::include(const Job& job, int64_t first_group) {
  include({job.streams.x, job.streams.in_dtype, job.op == Op::kObserve},
          std::span(job.nest.loops, job.nest.depth), first_group);
}

void Ranges::include(Scanned x, std::span<const Loop> loops, int64_t group) {
  const Loop &outer = loops.front(), &row = loops.back();
  if (loops.size() == 1) return include_row(x, row, group);
  if (loops.size() == 2 && outer.block[0] == 1) {
    if (row.stride[0] == 0) {
      return kernels().include_cells(x, outer.extent, row.extent, from(group), outer.stride[0]);
    }
    if (outer.stride[0] == 0 && row.block[0] == 1) return include_columns(x, outer.extent, row, group);
  }
  int64_t pitch = 1;
  for (const Loop& loop : loops.subspan(1)) pitch *= loop.extent;
  for (int64_t i = 0; i < outer.extent; ++i) {
    include(x.from(i * pitch), loops.subspan(1), group + i / outer.block[0] * outer.stride[0]);
  }
}

void Ranges::include_row(Scanned x, const Loop& row, int64_t group) {
  const int64_t run = row.shared(), cells = row.extent / run, stride = row.stride[0];
  if (run == 1 && stride == 1) return kernels().include_columns(x, 1, row.extent, from(group));
  kernels().include_cells(x, cells, run, from(group), stride);
  if (const int64_t rest = row.extent % run) {
    kernels().include_cells(x.from(cells * run), 1, rest, from(group + cells * stride), 0);
  }
}

void Ranges::include_columns(Scanned x, int64_t rows, const Loop& row, int64_t group) {
  const int64_t abreast = std::min(rows, ceil_div(kLeastWidth, row.extent)), width = abreast * row.extent;
  if (abreast == 1 && row.stride[0] == 1) return kernels().include_columns(x, rows, width, from(group));

  Ranges columns(width);
  const int64_t wide_rows = rows / abreast;
  kernels().include_columns(x, wide_rows, width, columns.from(0));
  kernels().include_columns(x.from(wide_rows * width), 1, rows % abreast * row.extent, columns.from(0));
  for (int64_t first = 0; first < width; first += row.extent) {
    for (int64_t i = 0; i < row.extent; ++i) merge(group + i * row.stride[0], columns, first + i);
  }
}

}  // namespace qk::cpu
