// Builds a Job an argument at a time, checking each.
#pragma once

#include "core/ieee.h"
#include "core/job.h"
#include "plan/granularity.h"

namespace qk {

namespace dtypes {
using enum DType;
// The first of each list is the default for an output.
inline constexpr DType kFloats[] = {kFloat32, kBFloat16, kFloat16, kFloat64};
inline constexpr DType kFloatsWithCodes[] = {kFloat32, kBFloat16, kFloat16};
inline constexpr DType kQuantized[] = {kInt8, kUInt8, kInt16, kInt32};
inline constexpr DType kCodes[] = {kInt8, kUInt8, kInt16, kInt32, kFloat8E4M3, kFloat8E5M2};
inline constexpr DType kIntegers[] = {kInt8, kUInt8, kInt16, kUInt16, kInt32, kUInt32, kInt64, kUInt64};
inline constexpr DType kNumbers[] = {kInt8,  kUInt8,  kInt16,   kUInt16,   kInt32,   kUInt32,
                                     kInt64, kUInt64, kFloat32, kBFloat16, kFloat16, kFloat64};
}  // namespace dtypes

// How a formula uses a scale, which decides the values that it can take.
enum class ScaleUse { kFactor, kDivisor, kInverted };

class Planner : public Checks {
 public:
  Planner(Job& job, Op op, std::string_view name, const View& x, DTypes x_dtypes,
          std::optional<int64_t> axis = {}, std::optional<Sizes> block_size = {});

  void output(std::optional<DType> dtype, DTypes allowed);
  // By default, the whole range of the output's dtype.
  void range(std::optional<int64_t> quant_min, std::optional<int64_t> quant_max);
  void range_within(int64_t quant_min, int64_t quant_max, int64_t lowest, int64_t highest,
                    std::string_view whose);

  // The formula's next parameter: its dtype, device and shape. Null means 0.
  void parameter(std::string_view name, const View* param, DTypes allowed);

  // An argument of one element that is no parameter of the formula. The host reads it if it can.
  Parameter single(std::string_view name, const View* value, DTypes allowed, double if_absent) const;
  // A switch, which is on if absent.
  Parameter flag(std::string_view name, const View* value) const {
    return single(name, value, dtypes::kIntegers, 1);
  }

  // fake_quant's switch.
  void gate(const View* enabled);

  void expect_dtype_of(std::string_view name, const View& view, DTypes allowed) const;

  // These check values, where the host can read them.
  void expect_scale(std::string_view name, const View& scale, DType precision, ScaleUse use) const;
  void expect_within(std::string_view name, const View* param, int64_t lowest, int64_t highest) const;
  // Expects int32 values, and makes the job wide unless they lie within +-narrow_limit.
  void zero_point_width(std::string_view name, const View* zero_point, int64_t narrow_limit);

  const Granularity& granularity() const { return granularity_; }

  void finish() { granularity_.build(job_.nest); }

 private:
  Parameter locate(std::string_view name, const View& param, DTypes allowed) const;

  IeeeScope ieee_;
  Job& job_;
  const View& x_;
  Granularity granularity_;
  int slot_ = 0;
};

}  // namespace qk
