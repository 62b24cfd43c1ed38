// A block format, as it crosses an op's schema: by name.
//
// A name is that of a preset or of an element type, and then any fields that differ from the preset's or from
// their defaults: "mxfp4", "mxfp4,rule=pow2_even", or "int4,block=1x128,rule=range,offset=min".
#pragma once

#include <optional>

#include "plan/checks.h"

namespace qk::plan {

// Python reads this table, and core/blocks.h lists the methods of its rows.
// clang-format off
inline constexpr Named<std::string_view> kFormats[] = {
    {"int4_group",       "int4,storage=input,arithmetic=reciprocal_input,gradient=masked,min_scale=normal"},
    {"int8_token",       "int8,block=1x-1,rule=range_0,storage=input,offset=zero_point,"
                         "arithmetic=reciprocal_input,gradient=masked,min_scale=normal"},
    {"int4_weight_only", "int4,block=1x128,rule=range,offset=mid,gradient=plain,min_scale=6.666666666666667e-08"},
    {"float8_row",       "e4m3,block=1x-1,storage=input,gradient=plain"},
    {"mxfp8",            "e4m3,rule=pow2_rceil,storage=e8m0,gradient=plain"},
    {"mxfp6",            "e2m3,rule=pow2_rceil,storage=e8m0,gradient=plain"},
    {"mxfp4",            "e2m1,rule=pow2_rceil,storage=e8m0,gradient=plain"},
    {"nvfp4",            "e2m1,block=1x16,storage=e4m3,arithmetic=reciprocal,gradient=plain,min_scale=0.015625,"
                         "tensor_scale=multiplier"},
    {"nvfp4_ct",         "e2m1,block=1x16,storage=e4m3,gradient=plain,tensor_scale=divisor"},
    {"q8_0",             "int8,storage=float16,arithmetic=ggml,rounding=half_away,gradient=plain,divisor=127"},
    {"q4_0",             "int4,rule=signed_max,storage=float16,arithmetic=ggml,rounding=add_half,gradient=plain,"
                         "divisor=-8"},
    {"q4_1",             "uint4,rule=range,storage=float16,offset=min,arithmetic=ggml,rounding=add_half,gradient=plain"},
    {"gguf_mxfp4",       "e2m1,rule=pow2_floor,storage=e8m0,rounding=half_down,gradient=plain"},
};
// clang-format on

// The fields as they are spelled. They point into the name, or into the table above.
struct Format {
  std::string_view element, block = "1x32", rule = "absmax", storage = "float32", offset = "none",
                            arithmetic = "divide", rounding = "half_even", gradient = "masked",
                            divisor = "none", min_scale = "none", tensor_scale = "none",
                            narrow_range = "false";

  static constexpr void fields(auto& a, auto&& field) {
    field("element", a.element);
    field("block", a.block);
    field("rule", a.rule);
    field("storage", a.storage);
    field("offset", a.offset);
    field("arithmetic", a.arithmetic);
    field("rounding", a.rounding);
    field("gradient", a.gradient);
    field("divisor", a.divisor);
    field("min_scale", a.min_scale);
    field("tensor_scale", a.tensor_scale);
    field("narrow_range", a.narrow_range);
  }

  static Format parse(std::string_view name, const Checks& checks);
};

// A format whose fields make sense together, for an input of one dtype.
class CheckedFormat {
 public:
  CheckedFormat(std::string_view name, DType input, const Checks& checks);

  // The block's size along each of x's dimensions, each of which it divides.
  PerDim block_of(const View& x) const;

  Options options;
  DType code_dtype, scale_dtype, offset_dtype;  // the last is kNone if there is no offset

 private:
  static constexpr int kMostSides = 8;

  void read_element(const Format& format);
  void read_block(std::string_view text);
  void read_rule(const Format& format);
  void read_storage(const Format& format);
  void read_rounding(const Format& format);
  std::optional<float> read_number(std::string_view field, std::string_view text) const;

  const Checks& checks_;
  float top_;
  int sides_ = 0;  // 0 is the whole tensor
  int64_t block_[kMostSides];
};

// Removes the text up to the first separator, and gives it.
std::string_view take(std::string_view& text, char separator);
// Says whether the text was one.
bool read(std::string_view text, int64_t& number);

}  // namespace qk::plan
