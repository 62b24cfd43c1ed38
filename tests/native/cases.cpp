// A statement draws from the generator once at most: compilers evaluate arguments in different orders.

#include "cases.h"

#include <array>
#include <numeric>
#include <utility>

#include "plan/checks.h"

using namespace qk;
using enum DType;

namespace {

void write(void* data, DType dtype, int64_t index, double value) {
  visit_dtype(dtype, [&]<class Stored>(Stored) {
    Stored& element = static_cast<Stored*>(data)[index];
    if constexpr (std::is_same_v<Stored, Float16>) {
      element.bits = static_cast<uint16_t>(to_float16(value));
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      element.bits = static_cast<uint16_t>(to_bfloat16(static_cast<float>(value)));
    } else if constexpr (std::is_integral_v<Stored>) {
      element = static_cast<Stored>(static_cast<int64_t>(value));
    } else {
      element = static_cast<Stored>(value);
    }
  });
}

int64_t product(const std::vector<int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

bool is_float(DType dtype) { return dtype >= kFloat16; }

}  // namespace

Case::Case(uint64_t seed) : random_(seed) {
  const Op op = pick({Op::kRequant,
                      Op::kRequant,
                      Op::kRequant,
                      Op::kRequant,
                      Op::kQuant,
                      Op::kQuant,
                      Op::kDequant,
                      Op::kFakeQuant,
                      Op::kFakeQuant,
                      Op::kLsq,
                      Op::kLsq,
                      Op::kStraightThrough,
                      Op::kFoldGradients,
                      Op::kObserve,
                      Op::kObserve,
                      Op::kObserve,
                      Op::kObserve,
                      Op::kObserve,
                      Op::kObserve,
                      Op::kDecode,
                      Op::kCastDeq,
                      Op::kCastHalf,
                      Op::kAddDeqRelu,
                      Op::kTensorScale,
                      Op::kBlockFakeQuant,
                      Op::kBlockFakeQuant,
                      Op::kBlockFakeQuant,
                      Op::kBlockFakeQuant,
                      Op::kBlockQuant,
                      Op::kBlockQuant,
                      Op::kBlockDequant,
                      Op::kPack,
                      Op::kUnpack});
  // Only a large reduction is split among threads or blocks.
  choose_shape(op == Op::kObserve || op == Op::kLsq || scans_blocks(op) ? 12 : 40);
  if (op == Op::kRequant) {
    plan_requant();
  } else if (op == Op::kObserve) {
    plan_observe();
  } else if (op == Op::kFoldGradients) {
    plan_fold_gradients();
  } else if (op >= Op::kPack) {
    plan_packing(op);
  } else if (op >= Op::kTensorScale) {
    plan_blocks(op);
  } else if (op >= Op::kCastDeq) {
    plan_ascend(op);
  } else {
    plan_affine(op);
  }
  std::ostringstream text;
  text << "seed " << seed << ", op " << int(op) << ", " << job.streams.in_dtype << " to "
       << job.streams.out_dtype << ", shape " << Sizes(sizes_) << ", strides " << Sizes(strides_)
       << ", blocks " << Sizes(blocks_) << " " << format_;
  description = text.str();
}

void Case::choose_shape(int64_t large_one_in) {
  const int64_t most = below(large_one_in) == 0 ? 200'000 : 9'000;
  do {
    sizes_.resize(1 + below(4));
    for (int64_t& size : sizes_) {
      size = below(2) ? 1 + below(9) : pick({16, 31, 32, 33, 49, 64, 96, 128, 196, 512, 1000, 2049});
    }
  } while (product(sizes_) > most || product(sizes_) * 100 < most * below(2) * 20);
  strides_ = dense_strides(sizes_, below(2));
}

Case::Ints Case::dense_strides(const Ints& sizes, bool shuffled) {
  Ints order(sizes.size()), strides(sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  for (size_t i = 1; shuffled && i < order.size(); ++i) std::swap(order[i], order[below(i + 1)]);
  int64_t stride = 1;
  for (const int64_t d : order) strides[d] = std::exchange(stride, stride * sizes[d]);
  return strides;
}

Case::Ints Case::parameter_sizes(bool one_axis) {
  Ints sizes(sizes_.size(), 1);
  if (below(3) == 0) return sizes;
  for (int64_t turns = one_axis ? 1 : 1 + below(2); turns > 0; --turns) {
    const int64_t d = below(sizes.size());
    sizes[d] = sizes_[d];
  }
  return sizes;
}

double Case::draw(Values values, DType dtype) {
  const int32_t bits = static_cast<int32_t>(random_());
  const int32_t any_magnitude = below(30) == 0 ? pick({INT32_MIN, INT32_MAX}) : bits >> below(32);
  switch (values) {
    case Values::kScale:
      return std::ldexp(bits & 1 ? 1 : 1 + (bits >> 8 & 0xFFFFF) * 0x1p-20, -int(below(4))) * scale_unit_;
    case Values::kZeroPoint:
      return bits >> 26;
    case Values::kAnyInt32:
      return any_magnitude;
    case Values::kMultiplier:
      return any_magnitude & INT32_MAX;
    case Values::kShift:
      return static_cast<double>(below(63));
    case Values::kData:
      if (!is_float(dtype)) return any_magnitude;
      if (below(20) == 0) return pick<double>({INFINITY, -INFINITY, NAN, -0.0, 1e-40, -3e38, 0.49999997});
      if (below(8) == 0) return any_magnitude;
      [[fallthrough]];
    case Values::kFinite:
      return bits & 1 ? (bits >> 22) / 16.0 : bits * 0x1p-25;
  }
  return 0;
}

const View& Case::tensor(const Ints& sizes, const Ints& strides, DType dtype, Values values) {
  const int64_t count = product(sizes);
  const Buffer& buffer = buffers_.emplace_back(count * size_of(dtype), below(6) == 0 ? size_of(dtype) : 0);
  for (int64_t i = 0; i < count; ++i) write(buffer.data(), dtype, i, draw(values, dtype));
  return views_.emplace_back(
      View{buffer.data(), dtype, {}, lists_.emplace_back(sizes), lists_.emplace_back(strides)});
}

const View& Case::input(DType dtype, Values values) {
  const View& view = tensor(sizes_, strides_, dtype, values);
  inputs_.push_back(view.data);
  return view;
}

const View& Case::parameter(DType dtype, Values values, const Ints& sizes) {
  return tensor(sizes, dense_strides(sizes, below(2)), dtype, values);
}

// Absent, or else mostly on. The values that are on need every byte of their dtype to be read.
const View* Case::flag() {
  if (below(3) == 0) return nullptr;
  const DType dtype = pick({kUInt8, kInt32, kInt64});
  const View& view = tensor({1}, {1}, dtype, Values::kShift);
  write(buffers_.back().data(), dtype, 0, below(4) ? std::ldexp(1, 8 * below(size_of(dtype))) : 0);
  return &view;
}

plan::ActivationArguments Case::activation() {
  return pick<plan::ActivationArguments>({{}, {}, {}, {}, {true}, {true}, {false, 0, 6}, {false, -20.3, {}}});
}

void Case::plan_twice(const std::function<Job()>& plan) {
  job = plan();
  for (View& view : views_) {
    const bool must_move =
        view.size() > 1 || std::ranges::count(inputs_, view.data) || std::ranges::count(state, view.data);
    if (must_move || below(2)) view.device = {"cuda", 0};
  }
  device_job = plan();
  for (Job* each : {&job, &device_job}) {
    each->streams.x = inputs_[0];
    if (inputs_.size() > 1) each->streams.second = inputs_[1];
  }
}

void Case::plan_affine(Op op) {
  const bool decodes = op == Op::kDecode;
  const DType real = pick({kFloat32, kFloat32, kBFloat16, kFloat16, decodes ? kFloat32 : kFloat64});
  const bool floats = op <= Op::kFakeQuant && real != kFloat64 && below(4) == 0;
  const plan::Name element = floats ? plan::Name(kFloatTypes[below(5)].name) : std::nullopt;
  const DType integer = decodes || floats ? kUInt8 : pick({kInt8, kInt8, kUInt8, kInt16, kInt32});
  const View& x =
      input(op == Op::kDequant || decodes ? integer : real, op == Op::kLsq ? Values::kFinite : Values::kData);

  View mask;
  if (op == Op::kStraightThrough || decodes) {
    mask = tensor({ceil_div(x.size(), kMaskBits)}, {1}, kInt32, Values::kAnyInt32);
  }
  const auto plan_with_mask = [&](auto plan) {
    plan_twice([&] {
      mask.device = x.device;
      return plan();
    });
    job.streams.mask = device_job.streams.mask = static_cast<uint32_t*>(const_cast<void*>(mask.data));
  };
  if (op == Op::kStraightThrough) {
    return plan_with_mask([&] { return plan::make_job(plan::StraightThroughArguments{x, mask, strides_}); });
  }

  Ints scale_sizes = parameter_sizes(false);
  std::optional<Sizes> block_size;
  if (below(3) == 0) {
    for (size_t d = 0; d < sizes_.size(); ++d) {
      blocks_.push_back(pick({1, 1, 3, 4, 32, 32, 64, 128}));
      scale_sizes[d] = ceil_div(sizes_[d], blocks_[d]);
    }
    block_size = blocks_;
  }
  const Ints zero_point_sizes = below(3) ? scale_sizes : parameter_sizes(false);
  const View& scale =
      parameter(pick({kFloat32, kFloat32, kFloat16, kBFloat16, kFloat64}), Values::kScale, scale_sizes);
  const bool fake = op == Op::kFakeQuant || op == Op::kLsq;
  const Values offsets = fake || decodes || below(4) ? Values::kZeroPoint : Values::kAnyInt32;
  const View* zero_point = below(4) && !floats
                               ? &parameter(pick({kInt32, kInt32, kInt8, kInt64, fake ? kFloat32 : kInt16}),
                                            offsets, zero_point_sizes)
                               : nullptr;
  const std::string_view rounding = kRoundings[floats || below(2) ? 0 : below(6)].name;
  const bool divide = below(2);
  const int64_t highest = floats ? 127 : pick({7, 127});
  const View* grad = op == Op::kLsq ? &input(real, Values::kFinite) : nullptr;
  const View* enabled = fake && below(2) ? flag() : nullptr;
  const plan::ActivationArguments first = activation();

  plan_with_mask([&] {
    const plan::AffineArguments affine{x, scale, zero_point};
    const plan::GranularityArguments groups{.block_size = block_size};
    if (op == Op::kQuant) {
      const plan::OutputArguments output{integer, {}, highest == 7 ? plan::Int(7) : std::nullopt};
      return plan::make_job(plan::QuantArguments{affine, groups, output, {rounding, divide}, element});
    }
    if (op == Op::kDequant) return plan::make_job(plan::DequantArguments{affine, groups, real, element});
    if (decodes) return plan::make_job(plan::DecodeArguments{{affine, groups, real}, mask, ~highest});
    const plan::GatedFakeQuantArguments gated{
        {affine, groups, {rounding, divide}, ~highest, highest, element}, first, enabled};
    return grad ? plan::make_job(plan::LsqArguments{gated, *grad}) : plan::make_job(gated);
  });
  writes_mask = op == Op::kFakeQuant && below(3);
  if (grad) sum_counts[0] = scale.size();
  if (grad && zero_point) sum_counts[1] = zero_point->size();
}

void Case::plan_fold_gradients() {
  strides_ = dense_strides(sizes_, false);
  const Values values = below(4) ? Values::kFinite : Values::kData;
  const View& grad = input(kFloat32, values);
  const View& weight = input(kFloat32, values);
  // Each row has two huge terms that cancel, so that the order of its sum shows.
  for (int64_t length = grad.size() / sizes_[0], row = 0; row < grad.size(); row += length) {
    for (const double huge : {0x1p60, -0x1p60}) {
      const int64_t at = row + below(length);
      write(const_cast<void*>(grad.data), kFloat32, at, 1);
      write(const_cast<void*>(weight.data), kFloat32, at, huge);
    }
  }
  View gain = tensor({sizes_[0]}, {1}, kFloat32, values);
  View mask = tensor({ceil_div(grad.size(), kMaskBits)}, {1}, kInt32, Values::kAnyInt32);
  const bool masks = below(4);
  plan_twice([&] {
    gain.device = mask.device = grad.device;
    return plan::make_job(
        plan::FoldGradientsArguments{grad, masks ? &mask : nullptr, strides_, weight, gain});
  });
  if (masks)
    job.streams.mask = device_job.streams.mask = static_cast<uint32_t*>(const_cast<void*>(mask.data));
}

void Case::plan_observe() {
  const DType real = pick({kFloat32, kFloat32, kBFloat16, kFloat16, kFloat64});
  // A few long channels, first or last in memory, take the most ways through the GPU's kernels.
  const bool long_channels = below(3) == 0;
  if (long_channels) {
    sizes_ = {pick({3, 4, 8, 8, 24}), 8 * (1 + below(below(2) ? 100 : 1500))};
    strides_ = dense_strides(sizes_, true);
  }
  // Among extreme values most ranges are alike, and an element that was missed would not show.
  const View& x = input(real, below(3) ? Values::kFinite : Values::kData);

  Ints groups;
  plan::Int axis;
  std::optional<Sizes> block_size;
  if (const int64_t kind = long_channels ? 1 : below(6); kind >= 3) {
    for (size_t d = 0; d < sizes_.size(); ++d) {
      const bool whole_rows = kind == 3 && strides_[d] > 1;
      blocks_.push_back(whole_rows ? 1 : pick({-1, -1, 1, 1, 3, 8, 32, 32, 128}));
      groups.push_back(blocks_[d] == -1 ? 1 : ceil_div(sizes_[d], blocks_[d]));
    }
    block_size = blocks_;
  } else if (kind >= 1) {
    axis = long_channels ? 0 : below(sizes_.size());
    groups = {sizes_[*axis]};
  }

  const Ints strides = dense_strides(groups, false);
  const View& min = tensor(groups, strides, kFloat32, Values::kFinite);
  const View& max = tensor(groups, strides, kFloat32, Values::kFinite);
  const View& scale = tensor(groups, strides, kFloat32, Values::kScale);
  const View& zero_point = tensor(groups, strides, kInt32, Values::kZeroPoint);
  std::ranges::copy(std::array{min.data, max.data, scale.data, zero_point.data}, state);
  for (int64_t i = 0; i < min.size(); ++i) {
    const double low = read_parameter<double>(min.data, kFloat32, i);
    const bool observed = below(3);
    write(const_cast<void*>(min.data), kFloat32, i, observed ? low : INFINITY);
    write(const_cast<void*>(max.data), kFloat32, i, observed ? low + below(9) : -INFINITY);
  }

  const auto sometimes = [&](auto value) { return below(5) == 0 ? std::optional(value) : std::nullopt; };
  const int64_t highest = pick({7, 127, 32767});
  const std::string_view update = kUpdates[below(4)].name;
  const double constant = pick({0.01, 0.3, 1.0});
  const plan::Int symmetric = below(3) == 0 ? plan::Int(below(3)) : std::nullopt;
  const std::optional<double> range_min = sometimes(-0.3), range_max = sometimes(6.0);
  const View* eps = below(3) == 0 ? &tensor({1}, {1}, kFloat32, Values::kScale) : nullptr;
  const View *enabled = flag(), *fake_quant_enabled = flag();
  const bool divide = below(2);
  writes_out = below(4);
  writes_mask = writes_out && below(3);
  const bool folds = writes_out && real == kFloat32 && below(3) == 0, unfold = folds && below(2);
  writes_codes = writes_out && !folds && real != kFloat64 && highest <= 127 && below(2);
  const plan::ActivationArguments first = folds ? plan::ActivationArguments{} : activation();
  const View* gain = folds ? &tensor(groups, strides, kFloat32, Values::kData) : nullptr;
  if (folds) state[4] = gain->data;

  const std::string rounding(kRoundings[below(2) ? 0 : below(6)].name);
  const std::string format = "int16,quant_min=" + std::to_string(~highest) +
                             ",quant_max=" + std::to_string(highest) + ",rounding=" + rounding +
                             (divide ? ",divide=True" : "") +
                             (symmetric ? ",symmetric_zero_point=" + std::to_string(*symmetric) : "");

  plan_twice([&] {
    const plan::ObserveArguments observe{{axis, block_size}, first,     x,       {min},   {max},    {scale},
                                         {zero_point},       ~highest,  highest, update,  constant, symmetric,
                                         range_min,          range_max, eps,     enabled, gain};
    if (!writes_out) return plan::make_job(observe);
    const plan::ObserveFakeQuantArguments fused{observe, fake_quant_enabled, writes_mask, format, unfold};
    return writes_codes ? plan::make_job(plan::ObserveWithCodesArguments{fused}) : plan::make_job(fused);
  });
}

void Case::plan_requant() {
  const View& x = input(pick({kInt32, kInt32, kInt32, kInt32, kInt16, kInt8, kUInt8}));
  const Ints channels = parameter_sizes(true), single(sizes_.size(), 1);
  const auto some_sizes = [&] { return below(2) ? single : below(4) ? channels : parameter_sizes(true); };
  const auto offset = [&](int64_t one_in) -> const View* {
    if (below(one_in) != 0) return nullptr;
    const Values values = below(4) ? Values::kZeroPoint : Values::kAnyInt32;
    return &parameter(kInt32, values, some_sizes());
  };
  const View *input_zero_point = offset(3), *output_zero_point = offset(1), *bias = offset(3);
  const DType dtype = pick({kInt8, kInt8, kUInt8, kUInt8, kInt16, kInt32});
  const bool clamp = below(5), presplit = below(6) == 0, double_round = below(2);
  const std::string_view rounding = kRoundings[below(below(2) ? 3 : 6)].name;
  const std::string_view arithmetic = kArithmetics[below(3) ? below(7) : 0].name;
  const plan::Int lowest = clamp && below(4) == 0 ? plan::Int(3) : std::nullopt;

  const View& second =
      parameter(presplit ? kInt32 : kFloat32, presplit ? Values::kShift : Values::kScale, some_sizes());
  scale_unit_ = pick({0x1p-24, 0x1p-8, 0x1p-8, 0.5, 4.0, 0x1p20});
  const DType first_dtype = presplit ? kInt64 : pick({kFloat32, kFloat64});
  const View& first = parameter(first_dtype, presplit ? Values::kMultiplier : Values::kScale, channels);
  plan_twice([&] {
    const plan::RescaleArguments common{
        {dtype, lowest}, x, input_zero_point, output_zero_point, bias, {}, clamp};
    if (presplit)
      return plan::make_job(plan::RequantFixedArguments{common, first, second, rounding, double_round});
    return plan::make_job(plan::RequantArguments{common, first, second, rounding, arithmetic});
  });
  writes_mask = !clamp;
}

void Case::plan_ascend(Op op) {
  if (op != Op::kCastDeq) {
    const View& a = input(kInt32);
    const View* b = op == Op::kAddDeqRelu ? &input(kInt32) : nullptr;
    const double scale = pick({0.1, -0.003, 1e-7});
    return plan_twice([&] {
      return b ? plan::make_job(plan::AddDeqReluArguments{a, *b, scale})
               : plan::make_job(plan::CastHalfArguments{a, scale});
    });
  }
  const std::optional<bool> half_block = below(2) ? std::optional<bool>(below(2)) : std::nullopt;
  if (half_block) sizes_.back() = ceil_div(sizes_.back(), 16) * 16;
  strides_ = dense_strides(sizes_, false);
  const View& x = input(kInt16);
  words_.resize(pick({1, 16}));
  for (int64_t& word : words_) {
    word = reinterpret<int32_t>(static_cast<float>(draw(Values::kScale, kFloat32)));
    word |= below(1024) << 37;
  }
  plan_twice([&] { return plan::make_job(plan::CastDeqArguments{x, {words_}, half_block}); });
  job.streams.keep_other_half = device_job.streams.keep_other_half = half_block && below(2);
}
