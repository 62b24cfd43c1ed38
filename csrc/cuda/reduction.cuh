// A tensor seen from one of its parameters: as groups, one for each value, of the elements that use it.
#pragma once

#include "core/job.h"
#include "cuda/divisor.cuh"

namespace qk::cuda {

class Reduction {
 public:
  // If groups are made of whole packs of `pack` elements, their members are packs and not elements.
  Reduction(const Nest& nest, int slot, int pack) {
    const Loop& inner = nest.loops[nest.depth - 1];
    packed = pack > 1 && inner.shared() % pack == 0 && inner.extent % pack == 0;
    int64_t step = packed ? pack : 1;
    members_are_neighbours = (inner.stride[slot] == 0 ? inner.extent : inner.block[slot]) > step;

    for (int d = nest.depth - 1; d >= 0; --d) {
      const Loop& loop = nest.loops[d];
      const int64_t unit = packed && d == nest.depth - 1 ? pack : 1, extent = loop.extent / unit;
      const int64_t block = loop.stride[slot] == 0 ? extent : loop.block[slot] / unit;
      const int64_t blocks = ceil_div(extent, block);
      digits_[depth_++] = {Divisor(blocks), Divisor(block), extent, step};
      groups *= blocks;
      members *= block;
      step *= extent;
    }
  }

  // The first element of a group's member, or -1 if a short block lacks that member. Member 0 always exists.
  __device__ __forceinline__ int64_t element(int64_t group, int64_t member) const {
    int64_t index = 0;
    bool exists = true;
#pragma unroll 1
    for (int d = 0; d < depth_; ++d) {
      const Digit& digit = digits_[d];
      const int64_t i = digit.blocks.take_digit(group) * digit.block.value() + digit.block.take_digit(member);
      exists &= i < digit.extent;
      index += i * digit.step;
    }
    return exists ? index : -1;
  }

  int64_t groups = 1;
  int64_t members = 1;
  bool members_are_neighbours;  // otherwise groups are
  bool packed;

 private:
  struct Digit {
    Divisor blocks, block;
    int64_t extent, step;
  };

  int depth_ = 0;
  Digit digits_[Nest::kMaxDepth] = {};
};

}  // namespace qk::cuda
