// Which elements of x share each value of a parameter. Each parameter is read by its own shape.
#pragma once

#include <optional>

#include "core/nest.h"
#include "plan/checks.h"

namespace qk {

class Granularity {
 public:
  Granularity(const Checks& checks, const View& x, std::optional<int64_t> axis,
              std::optional<Sizes> block_size);

  // Parameter `slot` has this shape. Returns how many of x's dimensions it varies along.
  int read(int slot, std::string_view name, const View& param);

  // Whether two parameters vary along some same dimension.
  bool vary_together(int slot, int other) const;

  // How many blocks lie along each dimension. There must be a block_size.
  PerDim block_counts() const;

  // The loops over x in memory order, once every parameter has been read.
  void build(Nest& nest) const;

 private:
  enum class Kind : uint8_t { kTensor, kChannel, kBroadcast, kBlock };

  Kind classify(std::string_view name, const View& param) const;
  int64_t block(int d) const;
  int64_t blocks(int d) const;
  // The parameter's stride along dimension d of x; 0 if it does not vary there.
  int64_t stride(int slot, int d) const;
  void expect_options_used() const;

  const Checks& checks_;
  const View& x_;
  std::optional<int> axis_;
  std::optional<Sizes> block_size_;
  Kind kinds_[kMaxParams] = {};
  const View* params_[kMaxParams] = {};
  std::string_view first_varying_;
};

}  // namespace qk
