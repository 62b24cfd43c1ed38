// Each op's arguments, in its schema's order, checked and turned into a Job that lacks only its streams.
// A bad call throws std::runtime_error. Every back end goes through these, and so do fake tensors.
#pragma once

#include <optional>

#include "core/job.h"
#include "plan/view.h"

namespace qk::plan {

using Int = std::optional<int64_t>;
using Name = std::optional<std::string_view>;

Job requant(const View& x, const View& input_scale, const View* input_zero_point, const View& output_scale,
            const View* output_zero_point, Int axis, const View* bias, std::string_view rounding,
            std::string_view arithmetic, std::optional<DType> dtype, Int quant_min, Int quant_max, bool clamp,
            Name overflow);

Job requant_fixed(const View& x, const View& multiplier, const View& shift, const View* input_zero_point,
                  const View* output_zero_point, Int axis, const View* bias, Name rounding, bool double_round,
                  std::optional<DType> dtype, Int quant_min, Int quant_max, bool clamp, Name overflow);

Job quant(const View& x, const View& scale, const View* zero_point, Int axis, std::optional<Sizes> block_size,
          std::optional<DType> dtype, Int quant_min, Int quant_max, std::string_view rounding, bool divide);

Job dequant(const View& x, const View& scale, const View* zero_point, Int axis,
            std::optional<Sizes> block_size, std::optional<DType> dtype);

Job fake_quant(const View& x, const View& scale, const View* zero_point, int64_t quant_min, int64_t quant_max,
               Int axis, std::optional<Sizes> block_size, std::string_view rounding, bool divide);

Job gated_fake_quant(const View& x, const View& scale, const View* zero_point, int64_t quant_min,
                     int64_t quant_max, Int axis, std::optional<Sizes> block_size, std::string_view rounding,
                     bool divide, const View* enabled, bool relu);

// These two leave the job's observation.state to be filled in, as its streams are.
Job observe(const View& x, const View& min_val, const View& max_val, const View& scale,
            const View& zero_point, int64_t quant_min, int64_t quant_max, Int axis,
            std::optional<Sizes> block_size, std::string_view update, double averaging_constant,
            Int symmetric_zero_point, const View* eps, std::optional<double> range_min,
            std::optional<double> range_max, const View* enabled, bool relu);

Job observe_fake_quant(const View& x, const View& min_val, const View& max_val, const View& scale,
                       const View& zero_point, int64_t quant_min, int64_t quant_max, Int axis,
                       std::optional<Sizes> block_size, std::string_view update, double averaging_constant,
                       Int symmetric_zero_point, const View* eps, std::optional<double> range_min,
                       std::optional<double> range_max, const View* enabled, bool relu,
                       const View* fake_quant_enabled, bool divide, bool with_mask);

// `strides` are those of the output that the mask was written with.
Job straight_through(const View& grad, const View& mask, Sizes strides);

Job lsq(const View& grad, const View& x, const View& scale, const View* zero_point, int64_t quant_min,
        int64_t quant_max, Int axis, std::optional<Sizes> block_size, std::string_view rounding, bool divide,
        const View* enabled, bool relu);

// The job points into `deq`. With sixteen words or half blocks, x is taken in row-major order.
Job cast_deq(const View& x, std::span<const int64_t> deq, std::optional<bool> half_block);

Job cast_half(const View& x, double scale);

Job add_deq_relu(const View& a, const View& b, double scale);

}  // namespace qk::plan
