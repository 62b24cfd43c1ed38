#include "plan/granularity.h"

namespace qk {

Granularity::Granularity(const Checks& checks, const View& x, std::optional<int64_t> axis,
                         std::optional<Sizes> block_size)
    : checks_(checks), x_(x), block_size_(block_size) {
  const int rank = x.rank();
  if (axis) {
    if (rank == 0) checks.refuse("axis is ", *axis, ", but x has no dimensions");
    if (*axis < -rank || *axis >= rank) {
      checks.refuse("axis is ", *axis, ", but must be in [", -rank, ", ", rank - 1, "] for x of shape ",
                    x.sizes);
    }
    axis_ = static_cast<int>(*axis < 0 ? *axis + rank : *axis);
  }
  if (block_size) {
    if (block_size->size() != x.sizes.size()) {
      checks.refuse("block_size is ", *block_size,
                    ", but must have an entry for each dimension of x, which has shape ", x.sizes);
    }
    if (std::ranges::any_of(*block_size, [](int64_t size) { return size < 1 && size != -1; })) {
      checks.refuse("block_size is ", *block_size,
                    ", but each entry must be positive, or -1 for the whole dimension");
    }
  }
}

int64_t Granularity::block(int d) const { return (*block_size_)[d]; }

int64_t Granularity::blocks(int d) const {
  return block(d) == -1 ? 1 : x_.sizes[d] / block(d) + (x_.sizes[d] % block(d) != 0);
}

PerDim Granularity::block_counts() const {
  PerDim counts(x_.rank());
  for (int d = 0; d < x_.rank(); ++d) counts[d] = blocks(d);
  return counts;
}

Granularity::Kind Granularity::classify(std::string_view name, const View& param) const {
  if (param.size() == 1) return Kind::kTensor;

  if (param.rank() == x_.rank()) {
    bool per_block = block_size_.has_value(), broadcasts = true;
    for (int d = 0; d < x_.rank(); ++d) {
      per_block = per_block && param.sizes[d] == blocks(d);
      broadcasts = broadcasts && (param.sizes[d] == 1 || param.sizes[d] == x_.sizes[d]);
    }
    if (per_block) return Kind::kBlock;
    if (broadcasts) return Kind::kBroadcast;
  }
  if (param.rank() == 1 && axis_) {
    if (param.sizes[0] == x_.sizes[*axis_]) return Kind::kChannel;
    checks_.refuse(name, " has ", param.sizes[0], " elements, but must have 1 or ", x_.sizes[*axis_],
                   ", the size of axis ", *axis_, " of x, which has shape ", x_.sizes);
  }
  if (block_size_) {
    checks_.refuse(name, " has shape ", param.sizes, ", but block_size ", *block_size_, " on x of shape ",
                   x_.sizes, " needs ", Sizes(block_counts()));
  }
  if (param.rank() == 1 && x_.rank() > 1) {
    checks_.refuse(name, " has shape ", param.sizes, " and x has shape ", x_.sizes,
                   ": pass axis to say which dimension holds the channels");
  }
  checks_.refuse(name, " has shape ", param.sizes, ", but for x of shape ", x_.sizes,
                 " it must have one element, be 1-D with axis, or have x's rank with each size 1 or full");
}

int Granularity::read(int slot, std::string_view name, const View& param) {
  kinds_[slot] = classify(name, param);
  params_[slot] = &param;
  if (kinds_[slot] == Kind::kTensor) return 0;
  if (first_varying_.empty()) first_varying_ = name;
  return static_cast<int>(std::ranges::count_if(param.sizes, [](int64_t size) { return size != 1; }));
}

int64_t Granularity::stride(int slot, int d) const {
  if (kinds_[slot] == Kind::kTensor) return 0;
  const View& param = *params_[slot];
  if (kinds_[slot] == Kind::kChannel) return d == *axis_ ? param.strides[0] : 0;
  return param.sizes[d] > 1 ? param.strides[d] : 0;
}

bool Granularity::vary_together(int slot, int other) const {
  for (int d = 0; d < x_.rank(); ++d) {
    if (stride(slot, d) != 0 && stride(other, d) != 0) return true;
  }
  return false;
}

// One value suits any axis or block size. But if parameters vary, and none in the way that was asked for,
// the caller has made a mistake.
void Granularity::expect_options_used() const {
  if (first_varying_.empty()) return;
  bool one_block = block_size_.has_value();
  for (int d = 0; one_block && d < x_.rank(); ++d) one_block = blocks(d) == 1;

  bool uses_axis = false, uses_blocks = false;
  for (int slot = 0; slot < kMaxParams; ++slot) {
    if (params_[slot] == nullptr) continue;
    const Kind kind = kinds_[slot];
    const View& param = *params_[slot];
    uses_blocks |= kind == Kind::kBlock || (kind == Kind::kTensor && one_block);
    uses_axis |= kind == Kind::kChannel || (kind == Kind::kBlock && x_.rank() == 1) ||
                 (kind != Kind::kTensor && axis_ && param.sizes[*axis_] == x_.sizes[*axis_]);
  }
  if (block_size_ && !uses_blocks) {
    checks_.refuse("block_size is ", *block_size_, ", but ", first_varying_,
                   " does not have one value for each block of x, which has shape ", x_.sizes);
  }
  if (axis_ && !uses_axis) {
    checks_.refuse("axis is ", *axis_, ", but ", first_varying_,
                   " does not have one value for each index along it");
  }
}

void Granularity::build(Nest& nest) const {
  expect_options_used();
  const int64_t size = x_.size();
  if (first_varying_.empty() || size <= 1) {
    nest.loops[nest.depth++] = Loop::uniform(size);
    return;
  }
  const PerDim order = x_.result_order();
  for (int i = 0; i < x_.rank(); ++i) {
    const int d = static_cast<int>(order[i]);
    if (x_.sizes[d] == 1) continue;
    Loop loop = Loop::uniform(x_.sizes[d]);
    for (int slot = 0; slot < kMaxParams; ++slot) {
      loop.stride[slot] = stride(slot, d);
      if (kinds_[slot] == Kind::kBlock && loop.stride[slot] != 0) loop.block[slot] = block(d);
    }
    if (!nest.append(loop)) {
      checks_.refuse("the parameters cut x, of shape ", x_.sizes, ", into more than ", Nest::kMaxDepth,
                     " nested loops");
    }
  }
}

}  // namespace qk
