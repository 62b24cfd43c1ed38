// Random jobs of the block formats, and of packing. As in cases.cpp, a statement draws once at most.

#include "cases.h"
#include "plan/format.h"

using namespace qk;
using enum DType;

// A named format, with a few fields changed. Most changes make no sense, and are drawn again.
std::string Case::format_name(const std::string& block) {
  for (;;) {
    std::string name(plan::kFormats[below(std::size(plan::kFormats))].name);
    for (int64_t changes = below(2) ? 0 : below(4); changes > 0; --changes) {
      name +=
          pick({",element=int3", ",element=uint8", ",element=e5m2", ",element=e3m2", ",rule=absmax",
                ",rule=range_0", ",rule=pow2_even", ",rule=pow2_ceil", ",storage=input", ",storage=float32",
                ",offset=zero_point", ",offset=mid", ",arithmetic=reciprocal_input", ",arithmetic=divide",
                ",rounding=half_down", ",rounding=add_half", ",rounding=ceil", ",min_scale=0.25"});
    }
    name += ",block=" + block;
    try {
      plan::CheckedFormat(name, kFloat32, Checks("test"));
      return name;
    } catch (const std::runtime_error&) {
    }
  }
}

void Case::plan_blocks(Op op) {
  // Most are rectangles, which the fused kernels take. The largest of those take a GPU several turns.
  if (const int64_t kind = below(4); kind > 0) {
    if (kind == 1) blocks_ = {1, pick({16, 16, 32, 32, 32, 96, 128, 1152, 8224, 7, 33, 1001, 8195})};
    if (kind == 2) blocks_ = {pick({3, 16, 16, 32, 32, 32, 96, 128, 320}), 1};
    if (kind == 3)
      blocks_ = {pick({2, 7, 16, 32, 128}), pick({16, 16, 32, 32, 96, 96, 5, 40})};  // braces fix the order
    const bool large = blocks_[0] > 1 || blocks_[1] > 1000;
    sizes_ = {blocks_[0] * (1 + below(large ? 3 : 40))};
    sizes_.push_back((kind == 2 ? pick({32, 32, 32, 9, 35}) : blocks_[1]) * (1 + below(large ? 3 : 9)));
    strides_ = dense_strides(sizes_, below(4) == 0);
  } else {
    for (const int64_t size : sizes_) {
      const int64_t block = pick({-1, 1, 1, 1, 2, 8, 16});
      blocks_.push_back(size % block == 0 ? block : 1);
    }
  }
  std::string block;
  Ints counts;
  for (size_t d = 0; d < sizes_.size(); ++d) {
    block += (d > 0 ? "x" : "") + std::to_string(blocks_[d]);
    counts.push_back(blocks_[d] == -1 ? 1 : sizes_[d] / blocks_[d]);
  }
  do {
    format_ = format_name(block);
  } while (op == Op::kTensorScale && !format_.starts_with("nvfp4"));

  const DType real = pick({kFloat32, kFloat32, kBFloat16, kBFloat16, kFloat16});
  const Checks checks("test");
  const plan::CheckedFormat format(format_, real, checks);
  const bool scaled = format.options.format.tensor_scale != TensorScale::kNone;
  const View* g = scaled ? &tensor({1}, {1}, kFloat32, Values::kScale) : nullptr;
  const Ints in_order = dense_strides(counts, false);
  // A single block's arrays are on x's device, as all others are.
  const auto beside = [](const View& x, View view) { return view.device = x.device, view; };

  if (op == Op::kBlockDequant) {
    const View& codes = input(as_kernels_see(format.code_dtype));
    const View& scale = parameter(as_kernels_see(format.scale_dtype), Values::kData, counts);
    const View& offset =
        parameter(format.offset_dtype == kNone ? kInt8 : format.offset_dtype, Values::kData, counts);
    return plan_twice([&] {
      const View own = beside(codes, offset);
      return plan::make_job(plan::BlockDequantArguments{
          codes, beside(codes, scale), format.offset_dtype == kNone ? nullptr : &own, g, format_, real});
    });
  }

  // One value in twenty of kData is not finite, which would spoil most blocks.
  const View& x = input(real, below(4) ? Values::kFinite : Values::kData);
  const bool has_ranges = format.options.format.rule != Rule::kSignedMax && below(5) == 0;
  const View& min = tensor(counts, in_order, kFloat32, Values::kFinite);
  const View& max = tensor(counts, in_order, kFloat32, Values::kData);
  const View* enabled = below(2) ? flag() : nullptr;
  plan_twice([&] {
    const View ends[] = {beside(x, min), beside(x, max)};
    const plan::BlockArguments a{
        {x, format_}, g, has_ranges ? ends : nullptr, has_ranges ? ends + 1 : nullptr};
    if (op == Op::kTensorScale) return plan::make_job(plan::TensorScaleArguments{x, format_});
    if (op == Op::kBlockQuant) return plan::make_job(plan::BlockQuantArguments{a});
    return plan::make_job(plan::BlockFakeQuantArguments{a, enabled});
  });
  writes_mask = op == Op::kBlockFakeQuant && below(2);
}

void Case::plan_packing(Op op) {
  const bool halves = below(4) == 0;
  const int64_t bits = halves ? 4 : 1 + below(8);
  if (halves) sizes_.back() = 32 * (1 + below(4));
  const int64_t length = sizes_.back();
  if (op == Op::kUnpack) sizes_.back() = ceil_div(length * bits, 8);
  strides_ = dense_strides(sizes_, false);
  const View& bytes = input(kUInt8, Values::kAnyInt32);
  const DType dtype = pick({kInt8, kUInt8});
  plan_twice([&] {
    View unread = bytes;  // so that codes may have bits to spare
    unread.data = nullptr;
    const std::string_view order = halves ? "halves" : "stream";
    if (op == Op::kPack) return plan::make_job(plan::PackArguments{unread, bits, order});
    return plan::make_job(plan::UnpackArguments{unread, bits, order, length, dtype});
  });
}
