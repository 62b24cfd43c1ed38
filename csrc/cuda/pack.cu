// A thread moves one group of eight codes.

#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"
#include "cuda/pack.h"

namespace qk::cuda {
namespace {

struct Groups {
  Packing packing;
  const uint8_t* from;
  uint8_t* to;
  Divisor in_row;
  int64_t count;
};

template <bool kPacks>
__global__ void __launch_bounds__(kBlockThreads) move_groups(const __grid_constant__ Groups a) {
  int64_t row = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (row >= a.count) return;
  const Packing& packing = a.packing;
  const int64_t group = a.in_row.take_digit(row), codes = row * packing.row,
                bytes = row * packing.row_bytes();
  if (kPacks) return packing.pack(a.from + codes, a.to + bytes, group, packing.codes_in(group));
  packing.unpack(a.from + bytes, a.to + codes, group, packing.codes_in(group));
}

}  // namespace

void run_packing(const Job& job, Stream stream) {
  const int64_t in_row = job.packing.row_groups(), count = job.size / job.packing.row * in_row;
  launch_warps(job.op == Op::kPack ? move_groups<true> : move_groups<false>, ceil_div(count, kWarp), stream,
               Groups{job.packing, static_cast<const uint8_t*>(job.streams.x),
                      static_cast<uint8_t*>(job.streams.out), Divisor(in_row), count});
}

}  // namespace qk::cuda
