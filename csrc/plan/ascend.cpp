// Ascend's DEQSCALE casts.

#include "core/ascend.h"

#include "plan/arguments.h"
#include "plan/planner.h"

namespace qk::plan {
namespace {

constexpr DType kInt16Only[] = {DType::kInt16};
constexpr DType kInt32Only[] = {DType::kInt32};

Job half_job(Op op, std::string_view name, const View& x, double scale) {
  Job job;
  Planner planner(job, op, name, x, kInt32Only);
  job.streams.out_dtype = DType::kFloat16;
  job.params[0].constant = from_float16(to_float16(scale));
  if (!std::isfinite(job.params[0].constant)) {
    planner.refuse("scale is ", Exactly{scale}, ", but must be finite in float16");
  }
  planner.finish();
  return job;
}

}  // namespace

Job make_job(const CastDeqArguments& arguments) {
  const auto& [x, deq, half_block] = arguments;
  Job job;
  Planner planner(job, Op::kCastDeq, "cast_deq", x, kInt16Only);
  if (deq.size() != 1 && deq.size() != DeqScale::kLanes) {
    planner.refuse("deq has ", deq.size(), " entries, but must have 1, or one for each of the 16 lanes");
  }
  bool all_signed = true;
  for (const int64_t word : deq) {
    if (word & ~DeqScale::kFields) {
      planner.refuse("deq holds the word 0x", std::hex, word,
                     ", but only bits 0 to 31 and 37 to 46 may be set");
    }
    const DeqScale entry = DeqScale::from_word(word);
    if (!std::isfinite(entry.scale)) {
      planner.refuse("deq holds the scale ", Exactly{entry.scale}, ", but it must be finite");
    }
    all_signed &= entry.is_signed;
  }
  job.streams.out_dtype = all_signed ? DType::kInt8 : DType::kUInt8;

  if (half_block) {
    if (x.rank() == 0 || x.sizes.back() % DeqScale::kLanes != 0) {
      planner.refuse("x has shape ", x.sizes, ", but half_block needs a last dimension divisible by 16");
    }
    job.streams.half_block = *half_block ? HalfBlock::kHigh : HalfBlock::kLow;
  }

  if (deq.size() == 1) {
    job.params[0].constant = static_cast<double>(deq[0]);
    planner.finish();
    return job;
  }
  job.params[0] = {.data = deq.data(), .dtype = DType::kInt64};
  job.nest.loops[job.nest.depth++] = Loop::uniform(ceil_div(job.size, DeqScale::kLanes));
  Loop& lanes = job.nest.loops[job.nest.depth++] = Loop::uniform(DeqScale::kLanes);
  lanes.stride[0] = 1;
  return job;
}

Job make_job(const CastHalfArguments& a) { return half_job(Op::kCastHalf, "cast_half", a.x, a.scale); }

Job make_job(const AddDeqReluArguments& arguments) {
  const auto& [a, b, scale] = arguments;
  const Checks checks("add_deq_relu");
  checks.expect_dtype("the dtype of a", a.dtype, kInt32Only);
  checks.expect_like("b", b, "a", a.dtype, a.sizes, a.device);
  return half_job(Op::kAddDeqRelu, "add_deq_relu", a, scale);
}

}  // namespace qk::plan
