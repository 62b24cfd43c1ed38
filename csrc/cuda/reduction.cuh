// A tensor seen from one of its parameters: as groups, one for each value, of the elements that use it.
#pragma once

#include "core/job.h"
#include "cuda/divisor.cuh"
#include "cuda/run.h"

namespace qk::cuda {

class Reduction {
 public:
  // If groups are made of whole units of `per_unit` elements, their members are units and not elements.
  Reduction(const Nest& nest, int slot, int per_unit) {
    const Loop& inner = nest.loops[nest.depth - 1];
    per_member = inner.shared() % per_unit == 0 && inner.extent % per_unit == 0 ? per_unit : 1;
    members_are_neighbours = (inner.stride[slot] == 0 ? inner.extent : inner.block[slot]) > per_member;

    int64_t step = 1, reach = 1;
    int sides = 0;  // the loops along which a group extends
    for (int d = nest.depth - 1; d >= 0; --d) {
      const Loop& loop = nest.loops[d];
      const int64_t unit = d == nest.depth - 1 ? per_member : 1, extent = loop.extent / unit;
      const int64_t block = loop.stride[slot] == 0 ? extent : loop.block[slot] / unit;
      const int64_t blocks = ceil_div(extent, block);
      digits_[depth_++] = {Divisor(blocks), Divisor(block), extent, step};
      if (block > 1 && ++sides == 1) {
        row_ = Divisor(block);
        along_row_ = step;
      } else if (block > 1) {
        between_rows_ = step - row_.value() * along_row_;
      }
      rectangular_ &= sides <= 2 && extent % block == 0;
      reach *= blocks * block;
      groups *= blocks;
      members *= block;
      step *= extent;
    }
    short_ = reach <= thresholds.longest_short_index;
  }

  // A member's position is its index in the tensor, counted in members. Member 0 always exists.
  __device__ __forceinline__ int64_t origin(int64_t group) const {
    return short_ ? position(ShortIndex(group), ShortIndex{0}) : position(group, int64_t{0});
  }

  // Takes the members `first`, `first + step` and so on, of a group that starts at `origin`. It calls
  // load(position) for kHeld of them, so that those loads overlap, and then use(position, loaded) for each.
  template <int kHeld, class Load, class Use>
  __device__ __forceinline__ void for_each_member(int64_t group, int64_t origin, ShortIndex first,
                                                  ShortIndex step, Load load, Use use) const {
    if (short_ && rectangular_) {
      const auto position_of = [&](ShortIndex member) {
        return ShortIndex(origin) + member * along_row_ + row_.quotient(member) * between_rows_;
      };
      const ShortIndex rest = walk<kHeld>(first, step, position_of, load, use);
      walk<1>(rest, step, position_of, load, use);
    } else {
      walk<kHeld>(int64_t{first}, step, [&](int64_t member) { return position(group, member); }, load, use);
    }
  }

  int64_t groups = 1;
  int64_t members = 1;
  bool members_are_neighbours;  // otherwise groups are
  int per_member;               // elements

 private:
  struct Digit {
    Divisor blocks, block;
    int64_t extent, step;
  };

  // A short block lacks some members.
  template <class Index>
  static constexpr Index kMissing = Index(-1);

  template <class Index>
  __device__ __forceinline__ Index position(Index group, Index member) const {
    Index sum = 0;
    bool exists = true;
#pragma unroll 1
    for (int d = 0; d < depth_; ++d) {
      const Digit& digit = digits_[d];
      const Index i =
          digit.blocks.take_digit(group) * Index(digit.block.value()) + digit.block.take_digit(member);
      exists &= i < Index(digit.extent);
      sum += i * Index(digit.step);
    }
    return exists ? sum : kMissing<Index>;
  }

  // Short indices go in whole batches, with no test for each member, and this returns the first that is left.
  // Long ones allow for missing members anyway, and so take the last batch too.
  template <int kHeld, class Index, class Position, class Load, class Use>
  __device__ __forceinline__ Index walk(Index member, ShortIndex step, Position position_of, Load load,
                                        Use use) const {
    constexpr bool kWhole = std::is_same_v<Index, ShortIndex>;
#pragma unroll 1
    while (member + (kWhole ? (kHeld - 1) * step : 0) < Index(members)) {
      Index positions[kHeld];
      decltype(load(member)) held[kHeld] = {};
#pragma unroll
      for (int k = 0; k < kHeld; ++k, member += step) {
        positions[k] = kWhole || member < Index(members) ? position_of(member) : kMissing<Index>;
        if (kWhole || positions[k] != kMissing<Index>) held[k] = load(positions[k]);
      }
#pragma unroll
      for (int k = 0; k < kHeld; ++k) {
        if (kWhole || positions[k] != kMissing<Index>) use(positions[k], held[k]);
      }
    }
    return member;
  }

  // Nearly every group is a rectangle, such as a channel's 49 pixels in each image. Its members are then
  // found with one division. `between_rows_` is what a new row adds beyond `along_row_`.
  bool rectangular_ = true;
  Divisor row_;
  ShortIndex along_row_ = 0, between_rows_ = 0;

  bool short_;
  int depth_ = 0;
  Digit digits_[Nest::kMaxDepth] = {};
};

}  // namespace qk::cuda
