// Each op's arguments, as a struct with one list of its fields.
//
// The list gives the order and names of the op's schema, the members' types give its types, and their
// initializers its defaults. The same list unpacks a call from torch's stack and from Python. So a new
// argument is a member and a line in fields(), and a new op is a struct and an entry in Ops.
//
// make_job() checks the arguments, and gives a Job that lacks only its memory. A bad call throws
// std::runtime_error. Every back end goes through it, and so do fake tensors.
//
// Ops without a leading underscore are public. Users store programs that name them, so they may only gain
// arguments, at the end and with defaults.
#pragma once

#include <optional>

#include "core/formula.h"
#include "plan/checks.h"

namespace qk::plan {

// A tensor is a View, or a pointer to one if it is optional. These are the other types of argument.
struct Mutable : View {};  // a tensor that the op writes to
struct Words : Sizes {};   // a list of plain integers, where Sizes may be symbolic
using Int = std::optional<int64_t>;
using Float = std::optional<double>;
using Name = std::optional<std::string_view>;

struct Signature {
  std::string_view name;
  int required;    // the first so many arguments have no default
  int positional;  // any after so many are given by keyword
  int results = 1;
  bool has_out = false;  // there is also _<name>_out, which takes a tensor to write to before the rest
};

// Groups of arguments that several ops have.

struct AffineArguments {
  View x, scale;
  const View* zero_point = nullptr;

  static constexpr void fields(auto& a, auto&& field) {
    field("x", a.x);
    field("scale", a.scale);
    field("zero_point", a.zero_point);
  }
};

struct GranularityArguments {
  Int axis;
  std::optional<Sizes> block_size;

  static constexpr void fields(auto& a, auto&& field) {
    field("axis", a.axis);
    field("block_size", a.block_size);
  }
};

// How x over the scale becomes a code.
struct RoundingArguments {
  std::string_view rounding = "half_even";
  bool divide = false;

  static constexpr void fields(auto& a, auto&& field) {
    field("rounding", a.rounding);
    field("divide", a.divide);
  }

  void copy_to(Options& options, const Checks& checks) const {
    options.rounding = checks.parse("rounding", rounding, kRoundings);
    options.divide = divide;
  }
};

// The activation function that x goes through first: a ReLU, or a clamp such as ReLU6.
struct ActivationArguments {
  bool relu = false;
  Float clamp_min, clamp_max;

  static constexpr void fields(auto& a, auto&& field) {
    field("relu", a.relu);
    field("clamp_min", a.clamp_min);
    field("clamp_max", a.clamp_max);
  }

  void copy_to(Options& options, const Checks& checks) const;
};

// By default int8, and all of the dtype's range.
struct OutputArguments {
  std::optional<DType> dtype;
  Int quant_min, quant_max;

  static constexpr void fields(auto& a, auto&& field) {
    field("dtype", a.dtype);
    field("quant_min", a.quant_min);
    field("quant_max", a.quant_max);
  }
};

// requant and requant_fixed.

struct RescaleArguments : OutputArguments {
  View x;
  const View *input_zero_point = nullptr, *output_zero_point = nullptr, *bias = nullptr;
  Int axis;
  bool clamp = true;
  Name overflow;

  static constexpr void output_fields(auto& a, auto&& field) {
    OutputArguments::fields(a, field);
    field("clamp", a.clamp);
    field("overflow", a.overflow);
  }
};

struct RequantArguments : RescaleArguments {
  static constexpr Signature kSignature{"requant", 5, 5, 1, true};
  View input_scale, output_scale;
  std::string_view rounding = "half_even", arithmetic = "float32";

  static constexpr void fields(auto& a, auto&& field) {
    field("x", a.x);
    field("input_scale", a.input_scale);
    field("input_zero_point", a.input_zero_point);
    field("output_scale", a.output_scale);
    field("output_zero_point", a.output_zero_point);
    field("axis", a.axis);
    field("bias", a.bias);
    field("rounding", a.rounding);
    field("arithmetic", a.arithmetic);
    output_fields(a, field);
  }
};
Job make_job(const RequantArguments&);

// These members hide requant's, so its list serves.
struct RequantScalarArguments : RequantArguments {
  static constexpr Signature kSignature{"requant.scalar", 5, 5};
  double input_scale = 1, output_scale = 1;
  Int input_zero_point, output_zero_point;
};
Job make_job(const RequantScalarArguments&);

struct RequantFixedArguments : RescaleArguments {
  static constexpr Signature kSignature{"requant_fixed", 3, 5, 1, true};
  View multiplier, shift;
  Name rounding;
  bool double_round = false;

  static constexpr void fields(auto& a, auto&& field) {
    field("x", a.x);
    field("multiplier", a.multiplier);
    field("shift", a.shift);
    field("input_zero_point", a.input_zero_point);
    field("output_zero_point", a.output_zero_point);
    field("axis", a.axis);
    field("bias", a.bias);
    field("rounding", a.rounding);
    field("double_round", a.double_round);
    output_fields(a, field);
  }
};
Job make_job(const RequantFixedArguments&);

// quant, dequant, fake_quant and its gradients.

struct QuantArguments : AffineArguments, GranularityArguments, OutputArguments, RoundingArguments {
  static constexpr Signature kSignature{"quant", 2, 3, 1, true};
  Name element;  // a float type

  static constexpr void fields(auto& a, auto&& field) {
    AffineArguments::fields(a, field);
    GranularityArguments::fields(a, field);
    OutputArguments::fields(a, field);
    RoundingArguments::fields(a, field);
    field("element", a.element);
  }
};
Job make_job(const QuantArguments&);

struct DequantArguments : AffineArguments, GranularityArguments {
  static constexpr Signature kSignature{"dequant", 2, 3, 1, true};
  std::optional<DType> dtype;
  Name element;

  static constexpr void fields(auto& a, auto&& field) {
    AffineArguments::fields(a, field);
    GranularityArguments::fields(a, field);
    field("dtype", a.dtype);
    field("element", a.element);
  }
};
Job make_job(const DequantArguments&);

struct FakeQuantArguments : AffineArguments, GranularityArguments, RoundingArguments {
  static constexpr Signature kSignature{"fake_quant", 2, 5};
  int64_t quant_min = -128, quant_max = 127;
  Name element;

  static constexpr void grid_fields(auto& a, auto&& field) {
    AffineArguments::fields(a, field);
    field("quant_min", a.quant_min);
    field("quant_max", a.quant_max);
    GranularityArguments::fields(a, field);
    RoundingArguments::fields(a, field);
  }

  static constexpr void fields(auto& a, auto&& field) {
    grid_fields(a, field);
    field("element", a.element);
  }
};
Job make_job(const FakeQuantArguments&);

struct GatedFakeQuantArguments : FakeQuantArguments, ActivationArguments {
  static constexpr Signature kSignature{"gated_fake_quant", 2, 5};
  const View* enabled = nullptr;

  static constexpr void fields(auto& a, auto&& field) {
    grid_fields(a, field);
    field("enabled", a.enabled);
    ActivationArguments::fields(a, field);
    field("element", a.element);
  }
};
Job make_job(const GatedFakeQuantArguments&);

struct FakeQuantWithMaskArguments : GatedFakeQuantArguments {
  static constexpr Signature kSignature{"_fake_quant_with_mask", 2, 5, 2};
};

// The result of _observe_with_codes, from its codes in that result's shape and strides.
struct DecodeArguments : DequantArguments {
  static constexpr Signature kSignature{"_decode", 4, 8};
  View has_code;
  int64_t quant_min = -128;

  static constexpr void fields(auto& a, auto&& field) {
    AffineArguments::fields(a, field);
    field("has_code", a.has_code);
    field("quant_min", a.quant_min);
    GranularityArguments::fields(a, field);
    field("dtype", a.dtype);
  }
};
Job make_job(const DecodeArguments&);

struct StraightThroughArguments {
  static constexpr Signature kSignature{"_straight_through", 3, 3};
  View grad, mask;
  Sizes strides;  // of the output that the mask was written with

  static constexpr void fields(auto& a, auto&& field) {
    field("grad", a.grad);
    field("mask", a.mask);
    field("strides", a.strides);
  }
};
Job make_job(const StraightThroughArguments&);

struct LsqArguments : GatedFakeQuantArguments {
  static constexpr Signature kSignature{"_lsq", 3, 6, 3};
  View grad;

  static constexpr void fields(auto& a, auto&& field) {
    field("grad", a.grad);
    GatedFakeQuantArguments::fields(a, field);
  }
};
Job make_job(const LsqArguments&);

// For the weight and the gain of fake_quant(weight * gain). With no mask, they are those of the product
// alone.
struct FoldGradientsArguments {
  static constexpr Signature kSignature{"_fold_gradients", 5, 5, 2};
  View grad;
  const View* mask = nullptr;
  Sizes strides;  // as for _straight_through, with the first dimension outermost
  View weight, gain;

  static constexpr void fields(auto& a, auto&& field) {
    field("grad", a.grad);
    field("mask", a.mask);
    field("strides", a.strides);
    field("weight", a.weight);
    field("gain", a.gain);
  }
};
Job make_job(const FoldGradientsArguments&);

// observe, alone and fused with fake_quant. Their jobs lack observation.state too.

struct ObserveArguments : GranularityArguments, ActivationArguments {
  static constexpr Signature kSignature{"observe", 5, 7, 0};
  View x;
  Mutable min_val, max_val, scale, zero_point;
  int64_t quant_min = -128, quant_max = 127;
  std::string_view update = "extremes";
  double averaging_constant = 0.01;
  Int symmetric_zero_point;
  Float range_min, range_max;
  const View *eps = nullptr, *enabled = nullptr;
  const View* gain = nullptr;  // for each group; only the fused op takes it

  static constexpr void state_fields(auto& a, auto&& field) {
    field("x", a.x);
    field("min_val", a.min_val);
    field("max_val", a.max_val);
    field("scale", a.scale);
    field("zero_point", a.zero_point);
  }

  static constexpr void fields(auto& a, auto&& field) {
    state_fields(a, field);
    field("quant_min", a.quant_min);
    field("quant_max", a.quant_max);
    GranularityArguments::fields(a, field);
    field("update", a.update);
    field("averaging_constant", a.averaging_constant);
    field("symmetric_zero_point", a.symmetric_zero_point);
    field("eps", a.eps);
    field("range_min", a.range_min);
    field("range_max", a.range_max);
    field("enabled", a.enabled);
    ActivationArguments::fields(a, field);
  }

  // `address` gives the memory of a tensor that is to be written.
  ObserverState state(auto address) const {
    const auto floats = [&](const View& view) { return static_cast<float*>(address(view)); };
    return {floats(min_val), floats(max_val), floats(scale), static_cast<int32_t*>(address(zero_point)),
            gain ? static_cast<const float*>(gain->data) : nullptr};
  }
};
Job make_job(const ObserveArguments&);

// The format of an observed tensor. Its name is that of an element type, followed by any fields that are not
// at their default: "int4", or "int8,quant_min=-127,symmetric_zero_point=0,divide=True".
struct AffineFormat : RoundingArguments {
  int64_t quant_min = 0, quant_max = 0;  // by default the element's range
  Int symmetric_zero_point;

  static constexpr void fields(auto& a, auto&& field) {
    field("quant_min", a.quant_min);
    field("quant_max", a.quant_max);
    field("symmetric_zero_point", a.symmetric_zero_point);
    RoundingArguments::fields(a, field);
  }

  // The result points into the name.
  static AffineFormat parse(std::string_view name, const Checks& checks);
};

// The arguments from `format` to `clamp_max` are the same in each call, so a module keeps them as one tuple.
struct ObserveFakeQuantArguments : ObserveArguments {
  static constexpr Signature kSignature{"_observe_fake_quant", 5, 21, 2};
  const View* fake_quant_enabled = nullptr;
  bool with_mask = false;
  std::string_view format = "int8";
  bool unfold = false;

  static constexpr void fields(auto& a, auto&& field) {
    state_fields(a, field);
    field("eps", a.eps);
    field("enabled", a.enabled);
    field("fake_quant_enabled", a.fake_quant_enabled);
    field("with_mask", a.with_mask);
    field("format", a.format);
    GranularityArguments::fields(a, field);
    field("update", a.update);
    field("averaging_constant", a.averaging_constant);
    field("range_min", a.range_min);
    field("range_max", a.range_max);
    ActivationArguments::fields(a, field);
    field("gain", a.gain);
    field("unfold", a.unfold);
  }
};
Job make_job(const ObserveFakeQuantArguments&);

// After the result and the mask come the result's codes and `has_code`. Both are flat, and in memory order.
struct ObserveWithCodesArguments : ObserveFakeQuantArguments {
  static constexpr Signature kSignature{"_observe_with_codes", 5, 21, 4};
};
Job make_job(const ObserveWithCodesArguments&);

// The block formats. plan/format.h says how one is named.

struct TensorScaleArguments {
  static constexpr Signature kSignature{"tensor_scale", 2, 2};
  View x;
  std::string_view format;

  static constexpr void fields(auto& a, auto&& field) {
    field("x", a.x);
    field("format", a.format);
  }
};
Job make_job(const TensorScaleArguments&);

struct BlockArguments : TensorScaleArguments {
  const View* tensor_scale = nullptr;
  const View *min_val = nullptr, *max_val = nullptr;  // for each block, in place of its own range

  static constexpr void fields(auto& a, auto&& field) {
    TensorScaleArguments::fields(a, field);
    field("tensor_scale", a.tensor_scale);
    field("min_val", a.min_val);
    field("max_val", a.max_val);
  }
};
// How many blocks lie along each of x's dimensions, and the strides by which the kernels number them. That is
// in x's own memory order, unless ranges are given, which are row-major.
struct BlockGrid {
  PerDim counts, strides;
};
BlockGrid block_grid(const BlockArguments&);

// The codes, the scales, and the offsets, which are empty if the format has none.
struct BlockQuantArguments : BlockArguments {
  static constexpr Signature kSignature{"block_quant", 2, 3, 3};
};
Job make_job(const BlockQuantArguments&);

struct BlockFakeQuantArguments : BlockArguments {
  static constexpr Signature kSignature{"block_fake_quant", 2, 3};
  const View* enabled = nullptr;

  static constexpr void fields(auto& a, auto&& field) {
    BlockArguments::fields(a, field);
    field("enabled", a.enabled);
  }
};
Job make_job(const BlockFakeQuantArguments&);

struct BlockFakeQuantWithMaskArguments : BlockFakeQuantArguments {
  static constexpr Signature kSignature{"_block_fake_quant_with_mask", 2, 3, 2};
};

struct BlockDequantArguments {
  static constexpr Signature kSignature{"block_dequant", 4, 5};
  View codes, scale;
  const View *offset = nullptr, *tensor_scale = nullptr;
  std::string_view format;
  std::optional<DType> dtype;

  static constexpr void fields(auto& a, auto&& field) {
    field("codes", a.codes);
    field("scale", a.scale);
    field("offset", a.offset);
    field("format", a.format);
    field("tensor_scale", a.tensor_scale);
    field("dtype", a.dtype);
  }
};
Job make_job(const BlockDequantArguments&);

struct PackArguments {
  static constexpr Signature kSignature{"pack", 2, 3};
  View codes;
  int64_t bits = 8;
  std::string_view order = "stream";

  static constexpr void fields(auto& a, auto&& field) {
    field("codes", a.codes);
    field("bits", a.bits);
    field("order", a.order);
  }
};
Job make_job(const PackArguments&);

struct UnpackArguments {
  static constexpr Signature kSignature{"unpack", 2, 3};
  View packed;
  int64_t bits = 8;
  std::string_view order = "stream";
  Int length;  // of a row of codes; by default as many as fit
  std::optional<DType> dtype;

  static constexpr void fields(auto& a, auto&& field) {
    field("packed", a.packed);
    field("bits", a.bits);
    field("order", a.order);
    field("length", a.length);
    field("dtype", a.dtype);
  }
};
Job make_job(const UnpackArguments&);

// Ascend's casts.

// The job points into `deq`. With sixteen words or half blocks, x is taken in row-major order.
struct CastDeqArguments {
  static constexpr Signature kSignature{"cast_deq", 2, 2, 1, true};
  View x;
  Words deq;
  std::optional<bool> half_block;

  static constexpr void fields(auto& a, auto&& field) {
    field("x", a.x);
    field("deq", a.deq);
    field("half_block", a.half_block);
  }
};
Job make_job(const CastDeqArguments&);

struct CastHalfArguments {
  static constexpr Signature kSignature{"cast_half", 2, 2};
  View x;
  double scale = 1;

  static constexpr void fields(auto& a, auto&& field) {
    field("x", a.x);
    field("scale", a.scale);
  }
};
Job make_job(const CastHalfArguments&);

struct AddDeqReluArguments {
  static constexpr Signature kSignature{"add_deq_relu", 3, 3};
  View a, b;
  double scale = 1;

  static constexpr void fields(auto& self, auto&& field) {
    field("a", self.a);
    field("b", self.b);
    field("scale", self.scale);
  }
};
Job make_job(const AddDeqReluArguments&);

using Ops = TypeList<RequantArguments, RequantScalarArguments, RequantFixedArguments, QuantArguments,
                     DequantArguments, FakeQuantArguments, GatedFakeQuantArguments,
                     FakeQuantWithMaskArguments, DecodeArguments, StraightThroughArguments, LsqArguments,
                     FoldGradientsArguments, ObserveArguments, ObserveFakeQuantArguments,
                     ObserveWithCodesArguments, CastDeqArguments, CastHalfArguments, AddDeqReluArguments,
                     TensorScaleArguments, BlockQuantArguments, BlockFakeQuantArguments,
                     BlockFakeQuantWithMaskArguments, BlockDequantArguments, PackArguments, UnpackArguments>;

// Calls `visit` with each op's arguments, at their defaults.
void for_each_op(auto&& visit) {
  [&]<class... Arguments>(TypeList<Arguments...>) { (visit(Arguments{}), ...); }(Ops{});
}

}  // namespace qk::plan
