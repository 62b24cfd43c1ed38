#include "plan/result.h"

#include <bit>

#include "plan/checks.h"

namespace qk::plan {

Layout layout_of(const Job& job, const View& x) {
  const bool halves = job.streams.half_block != HalfBlock::kNo;
  // Packed rows, and cast_deq's lanes and blocks, count elements in row-major order.
  const bool packs = job.op == Op::kPack || job.op == Op::kUnpack;
  const bool row_major = halves || packs || (job.op == Op::kCastDeq && job.nest.depth > 1);
  const PerDim input_strides = row_major ? contiguous_strides(x.sizes) : x.result_strides();
  Layout layout{PerDim(x.rank()), input_strides, input_strides};
  for (int d = 0; d < x.rank(); ++d) layout.sizes[d] = x.sizes[d];
  if (halves || packs) {
    int64_t& last = layout.sizes[x.rank() - 1];
    last = halves ? 2 * last : job.op == Op::kPack ? job.packing.row_bytes() : job.packing.row;
    layout.strides = contiguous_strides(layout.sizes);
  }
  return layout;
}

void expect_out(std::string_view op, const Job& job, const View& out, std::span<const View* const> inputs) {
  const Checks checks(op);
  const View& x = *inputs[0];
  checks.expect_like("out", out, "the result", job.result_dtype(), layout_of(job, x).sizes, x.device);
  if (out.may_overlap_itself()) {
    checks.refuse("out has strides ", out.strides, ", so its elements may overlap each other");
  }
  for (const View* input : inputs) {
    if (input != nullptr && out.may_overlap(*input)) {
      checks.refuse("out overlaps an input, but must have memory of its own");
    }
  }
}

void expect_no_overflow(const Job& job, const View& x, const uint32_t* mask) {
  const PerDim strides = x.result_strides(), row_major = contiguous_strides(x.sizes);
  const bool in_order = View{.sizes = x.sizes, .strides = strides}.has_layout(row_major);
  const auto row_major_index = [&](int64_t offset) {
    int64_t index = 0;
    for (int d = 0; d < x.rank(); ++d) {
      index += x.sizes[d] > 1 ? offset / strides[d] % x.sizes[d] * row_major[d] : 0;
    }
    return index;
  };

  int64_t count = 0, first = job.size;
  for (int64_t at = 0; at < job.size; at += kMaskBits) {
    uint32_t outside = ~mask[at / kMaskBits];
    if (job.size - at < kMaskBits) outside &= (1u << (job.size - at)) - 1;
    if (outside == 0) continue;
    const bool settled = in_order && count > 0;
    count += std::popcount(outside);
    for (; outside != 0 && !settled; outside &= outside - 1) {
      first = std::min(first, row_major_index(at + std::countr_zero(outside)));
    }
  }
  if (count == 0) return;

  PerDim position(x.rank());
  for (int d = 0; d < x.rank(); ++d) position[d] = first / row_major[d] % x.sizes[d];
  Checks(job.options.presplit ? "requant_fixed" : "requant")
      .refuse("overflow: ", count, " of ", job.size, " results do not fit ", job.streams.out_dtype,
              "; the first is at index ", first, ", which is x", Sizes(position));
}

}  // namespace qk::plan
