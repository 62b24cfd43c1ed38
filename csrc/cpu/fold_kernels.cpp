// The inner loop of Op::kFoldGradients. Like kernels.cpp, this is compiled once for each ISA, and all that it
// emits must lie in that ISA's namespace.

#include QK_ISA_HEADER

#include "core/training.h"
#include "cpu/streams.h"
#include "cpu/tile.h"

namespace qk::cpu::QK_ISA {
namespace {

constexpr int kSums = FoldGradients::kSums;
static_assert(kSums == kStep && kSums == kMaskBits);

// The flags of `count` elements from `at` on. A row may start anywhere in a word of the mask.
QK_INLINE uint32_t flags_from(const uint32_t* mask, uint64_t at, int count) {
  if (mask == nullptr) return ~0u;
  const uint64_t words = mask[at / kMaskBits] | uint64_t{mask[(at + count - 1) / kMaskBits]} << kMaskBits;
  return static_cast<uint32_t>(words >> at % kMaskBits);
}

// Writes the weights' gradient for the elements [at, end), and returns the gain's.
QK_INLINE float take_row(const FoldGradients formula, const Streams& s, int64_t at, int64_t end) {
  const float *grad = static_cast<const float*>(s.x), *weight = static_cast<const float*>(s.second);
  float* const out = static_cast<float*>(s.out);

  Vec<double> parts[kSums / kLanes];
  for (Vec<double>& part : parts) part = 0.0;
  for (; at + kSums <= end; at += kSums) {
    prefetch_step(grad, DType::kFloat32, at + kLookahead);
    prefetch_step(weight, DType::kFloat32, at + kLookahead);
    const uint32_t inside = flags_from(s.mask, at, kSums);
#pragma GCC unroll 4
    for (int i = 0; i < kSums; i += kLanes) {
      const auto passes = from_bits<float>(inside >> i);
      store(out + at + i, formula(load(grad + at + i), passes, load(weight + at + i), parts[i / kLanes]));
    }
  }

  double sums[kSums];
  for (int i = 0; i < kSums; i += kLanes) store(sums + i, parts[i / kLanes]);
  if (const int rest = static_cast<int>(end - at)) {
    const uint32_t inside = flags_from(s.mask, at, rest);
    for (int i = 0; i < rest; ++i)
      out[at + i] = formula(grad[at + i], inside >> i & 1, weight[at + i], sums[i]);
  }
  return static_cast<float>(add_by_halves(sums));
}

}  // namespace

QK_FLATTEN void fold_gradients(const Job& job, int64_t first_row, int64_t last_row) {
  // Local copies: the compiler then knows that no store changes them.
  const Streams streams = job.streams;
  const FoldedRows rows = job.rows;
  for (int64_t row = first_row; row < last_row; ++row) {
    rows.gain_gradient[row] = take_row({rows.gain[row]}, streams, row * rows.length, (row + 1) * rows.length);
  }
}

}  // namespace qk::cpu::QK_ISA
