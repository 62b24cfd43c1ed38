// Which formats mean something. Each refusal names the field to change.

#include <cfloat>
#include <locale>

#include "core/element.h"
#include "plan/format.h"

namespace qk::plan {
namespace {

constexpr Named<Rule> kRules[] = {
    {"absmax", Rule::kAbsmax},      {"signed_max", Rule::kSignedMax}, {"range", Rule::kRange},
    {"range_0", Rule::kRange0},     {"pow2_floor", Rule::kPow2Floor}, {"pow2_ceil", Rule::kPow2Ceil},
    {"pow2_even", Rule::kPow2Even}, {"pow2_rceil", Rule::kPow2Rceil},
};
constexpr Named<Storage> kStorages[] = {
    {"float32", Storage::kFloat32}, {"input", Storage::kInput}, {"float16", Storage::kFloat16},
    {"e8m0", Storage::kE8M0},       {"e4m3", Storage::kE4M3},
};
constexpr Named<Offset> kOffsets[] = {{"none", Offset::kNone},
                                      {"zero_point", Offset::kZeroPoint},
                                      {"min", Offset::kMin},
                                      {"mid", Offset::kMid}};
constexpr Named<Quotient> kQuotients[] = {
    {"divide", Quotient::kDivide},
    {"reciprocal", Quotient::kReciprocal},
    {"reciprocal_input", Quotient::kReciprocalInput},
    {"ggml", Quotient::kGgml},
};
constexpr Named<TensorScale> kTensorScales[] = {{"none", TensorScale::kNone},
                                                {"multiplier", TensorScale::kMultiplier},
                                                {"divisor", TensorScale::kDivisor}};
constexpr Named<bool> kFlags[] = {{"false", false}, {"true", true}};
constexpr Named<bool> kGradients[] = {{"masked", true}, {"plain", false}};

struct FormatRounding {
  Rounding rounding = Rounding::kHalfEven;
  Ties ties = Ties::kAsRounding;
};
constexpr Named<FormatRounding> kFormatRoundings[] = {
    {"half_even", {}},
    {"half_away", {Rounding::kHalfAway}},
    {"half_up", {Rounding::kHalfUp}},
    {"half_down", {.ties = Ties::kHalfDown}},
    {"add_half", {.ties = Ties::kAddHalf}},
    {"toward_zero", {Rounding::kTowardZero}},
    {"floor", {Rounding::kFloor}},
    {"ceil", {Rounding::kCeil}},
};

constexpr int32_t kFractionField = (1 << kFractionBits) - 1;

}  // namespace

CheckedFormat::CheckedFormat(std::string_view name, DType input, const Checks& checks) : checks_(checks) {
  const Format format = Format::parse(name, checks);
  FormatOptions& o = options.format;
  o.input = input;
  o.rule = checks.parse("rule", format.rule, kRules);
  o.storage = checks.parse("storage", format.storage, kStorages);
  o.offset = checks.parse("offset", format.offset, kOffsets);
  o.quotient = checks.parse("arithmetic", format.arithmetic, kQuotients);
  o.tensor_scale = checks.parse("tensor_scale", format.tensor_scale, kTensorScales);
  checks.parse("gradient", format.gradient, kGradients);
  read_element(format);
  read_block(format.block);
  read_rule(format);
  read_storage(format);
  read_rounding(format);
}

void CheckedFormat::read_element(const Format& format) {
  const bool has_offset = options.format.offset != Offset::kNone;
  const bool narrow = checks_.parse("narrow_range", format.narrow_range, kFlags);
  if (narrow && !format.element.starts_with("int")) {
    checks_.refuse("narrow_range is true, but only a signed integer has a lowest code to leave out");
  }
  if (const FloatType* type = find_float_type(format.element)) {
    if (has_offset) checks_.refuse("offset is '", format.offset, "', but a float element takes none");
    options.is_float = true;
    options.minifloat = *type;
    code_dtype = type->storage;
    top_ = type->top;
    return;
  }
  const ElementType* type = find_element_type(format.element);
  if (type == nullptr || type->bits < 2 || type->bits > 8) {
    checks_.refuse("element is '", format.element,
                   "', but must be int2 to int8, uint2 to uint8, e4m3, e5m2, e2m3, e3m2 or e2m1");
  }
  if (!type->is_signed && !has_offset) {
    checks_.refuse("offset is 'none', but ", type->name, " needs one to stand for negative values");
  }
  options.quant_min = static_cast<int32_t>(type->lowest()) + narrow;
  options.quant_max = static_cast<int32_t>(type->highest());
  code_dtype = type->storage;
  top_ = static_cast<float>(options.quant_max);
}

void CheckedFormat::read_block(std::string_view text) {
  if (text == "none") return;
  for (std::string_view rest = text; !rest.empty(); ++sides_) {
    if (sides_ == kMostSides)
      checks_.refuse("block is ", text, ", but may have at most ", kMostSides, " sizes");
    if (int64_t& size = block_[sides_]; !read(take(rest, 'x'), size) || (size < 1 && size != -1)) {
      checks_.refuse("block is ", text, ", but each size must be positive, or -1 for the whole dimension");
    }
  }
}

void CheckedFormat::read_rule(const Format& format) {
  FormatOptions& o = options.format;
  const bool spans = o.rule == Rule::kRange || o.rule == Rule::kRange0;
  if (spans && o.offset == Offset::kNone) {
    checks_.refuse("rule is '", format.rule, "', which needs an integer element with an offset");
  }
  if (!spans && o.rule != Rule::kAbsmax && o.offset != Offset::kNone) {
    checks_.refuse("offset is '", format.offset, "', but the rule '", format.rule, "' finds no least value");
  }
  if (o.rule == Rule::kSignedMax && (sides_ == 0 || std::count(block_, block_ + sides_, 1) < sides_ - 1)) {
    checks_.refuse("block is ", format.block,
                   ", but under signed_max it must lie along one dimension, so that ",
                   "one of two equal magnitudes is the first");
  }

  const std::optional<float> divisor = read_number("divisor", format.divisor);
  const float steps = static_cast<float>(options.quant_max - options.quant_min);
  o.divisor = divisor.value_or(options.is_float ? top_ : spans ? steps : steps / 2);
  if (o.divisor == 0 || (o.divisor < 0 && o.rule != Rule::kSignedMax)) {
    checks_.refuse("divisor is ", format.divisor, ", but must be positive, or under signed_max not 0");
  }
  if (!o.is_pow2()) return;

  if (divisor) checks_.refuse("divisor is ", format.divisor, ", but the rule '", format.rule, "' takes none");
  if (top_ < 2 || (o.rule == Rule::kPow2Even && !options.is_float)) {
    checks_.refuse("rule is '", format.rule, "', which ", format.element, " has no ",
                   top_ < 2 ? "room" : "mantissa", " for");
  }
  const int32_t top = reinterpret<int32_t>(top_);
  o.top_exponent = (top >> kFractionBits) - 127;
  if (o.rule == Rule::kPow2Ceil) o.carry = kFractionField;
  if (o.rule == Rule::kPow2Even) o.carry = 1 << (kFractionBits - options.minifloat.mantissa_bits - 1);
  // amax / top is above a power of two just where amax's fraction is above top's.
  if (o.rule == Rule::kPow2Rceil) o.carry = ~top & kFractionField;
}

void CheckedFormat::read_storage(const Format& format) {
  FormatOptions& o = options.format;
  constexpr DType kByStorage[] = {DType::kFloat32, DType::kNone, DType::kFloat16, DType::kFloat8E8M0,
                                  DType::kFloat8E4M3};
  scale_dtype = o.storage == Storage::kInput ? o.input : kByStorage[int(o.storage)];
  offset_dtype = o.offset == Offset::kNone ? DType::kNone : o.shifts() ? scale_dtype : code_dtype;

  if (o.storage == Storage::kE8M0 && !o.is_pow2()) {
    checks_.refuse("storage is 'e8m0', which holds powers of two, but the rule is '", format.rule, "'");
  }
  if (o.storage == Storage::kE4M3 && o.offset != Offset::kNone) {
    checks_.refuse("offset is '", format.offset, "', which needs float32, input or float16 storage");
  }
  if (o.tensor_scale != TensorScale::kNone) {
    if (o.storage != Storage::kE4M3 || o.rule != Rule::kAbsmax) {
      checks_.refuse("tensor_scale is '", format.tensor_scale,
                     "', which needs e4m3 storage and the rule absmax");
    }
    const bool multiplies = o.tensor_scale == TensorScale::kMultiplier;
    if (o.quotient != Quotient::kDivide && !(multiplies && o.quotient == Quotient::kReciprocal)) {
      checks_.refuse("arithmetic is '", format.arithmetic, "', but with this tensor scale it must be divide",
                     multiplies ? " or reciprocal" : "");
    }
  }
  // A power of two has an exact reciprocal, and a product is cheaper than a division.
  if (o.storage == Storage::kE8M0 && o.quotient == Quotient::kDivide) o.quotient = Quotient::kReciprocal;

  if (format.min_scale == "none") return;
  const float normal = scale_dtype == DType::kFloat16 ? 0x1p-14f
                       : o.storage == Storage::kE4M3  ? 0x1p-6f
                                                      : FLT_MIN;
  o.min_scale = format.min_scale == "normal" ? normal : *read_number("min_scale", format.min_scale);
  const auto refuse = [&](const char* why) {
    checks_.refuse("min_scale is ", format.min_scale, ", but ", why);
  };
  if (o.rule == Rule::kSignedMax) refuse("the scales of signed_max have either sign");
  if (o.min_scale <= 0) refuse("must be positive in float32");
  if (o.storage == Storage::kE8M0 && (reinterpret<int32_t>(o.min_scale) & kFractionField) != 0) {
    refuse("with e8m0 storage it must be a power of two, from 2^-126 up");
  }
}

void CheckedFormat::read_rounding(const Format& format) {
  const FormatRounding chosen = checks_.parse("rounding", format.rounding, kFormatRoundings);
  options.rounding = chosen.rounding;
  options.format.ties = chosen.ties;
  if (options.is_float && (chosen.rounding != Rounding::kHalfEven || chosen.ties == Ties::kAddHalf)) {
    checks_.refuse("rounding is '", format.rounding, "', but a float element takes half_even or half_down");
  }
}

std::optional<float> CheckedFormat::read_number(std::string_view field, std::string_view text) const {
  if (text == "none") return {};
  std::istringstream in{std::string(text)};
  in.imbue(std::locale::classic());
  double number;
  if (!(in >> number) || !in.eof() || std::abs(number) > FLT_MAX) {
    checks_.refuse(field, " is '", text, "', but must be a number that is finite in float32");
  }
  return static_cast<float>(number);
}

PerDim CheckedFormat::block_of(const View& x) const {
  const Sizes own(block_, sides_);
  const int spare = sides_ - x.rank();
  if (spare > 0 && std::ranges::any_of(own.first(spare), [](int64_t size) { return size > 1; })) {
    checks_.refuse("the format's block is ", own, ", but x has shape ", x.sizes);
  }
  PerDim block(x.rank());
  for (int d = 0; d < x.rank(); ++d) {
    block[d] = sides_ == 0 ? -1 : d + spare < 0 ? 1 : own[d + spare];
    if (x.sizes[d] % block[d] != 0) {
      checks_.refuse("the format's block is ", own, ", but must divide the shape of x, which is ", x.sizes);
    }
  }
  return block;
}

}  // namespace qk::plan
