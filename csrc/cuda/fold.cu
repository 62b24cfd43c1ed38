// A warp takes a row, and each of its lanes keeps one of the formula's running sums.

#include "core/training.h"
#include "cuda/fold.h"
#include "cuda/launch.cuh"

namespace qk::cuda {
namespace {

static_assert(FoldGradients::kSums == kWarp);

constexpr int kHeld = 8;  // elements that a lane loads before it uses any, so that their loads overlap

struct Rows : FoldedRows {
  const float *grad, *weight;
  const uint32_t* mask;
  float* out;
};

__global__ void __launch_bounds__(kBlockThreads, kLeastResidentBlocks)
    fold_gradients(const __grid_constant__ Rows a) {
  const int64_t row = warp_index();
  if (row >= a.count) return;
  const FoldGradients formula{a.gain[row]};
  const uint64_t end = (row + 1) * a.length;

  double sum = 0;
#pragma unroll 1
  for (uint64_t at = end - a.length + lane_index(); at < end; at += kHeld * kWarp) {
    // A lane's elements are a word of the mask apart, so they have the same bit of each.
    const uint32_t bit = 1u << at % kMaskBits;
    const int left = static_cast<int>(at_most<uint64_t>(end - at, kHeld * kWarp));
    float grad[kHeld] = {}, weight[kHeld] = {};
    uint32_t words[kHeld] = {};
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (k * kWarp >= left) continue;
      grad[k] = a.grad[at + k * kWarp];
      weight[k] = a.weight[at + k * kWarp];
      words[k] = a.mask ? a.mask[at / kMaskBits + k] : bit;
    }
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (k * kWarp < left) a.out[at + k * kWarp] = formula(grad[k], (words[k] & bit) != 0, weight[k], sum);
    }
  }
  for (int half = kWarp / 2; half > 0; half /= 2) sum += __shfl_xor_sync(kAllLanes, sum, half);
  if (lane_index() == 0) a.gain_gradient[row] = static_cast<float>(sum);
}

}  // namespace

void run_fold_gradients(const Job& job, Stream stream) {
  const Streams& s = job.streams;
  launch_warps(fold_gradients, job.rows.count, stream,
               Rows{job.rows, static_cast<const float*>(s.x), static_cast<const float*>(s.second), s.mask,
                    static_cast<float*>(s.out)});
}

}  // namespace qk::cuda
