// pack and unpack. A job's size counts codes.

#include "plan/arguments.h"
#include "plan/planner.h"
#include "plan/values.h"

namespace qk::plan {
namespace {

using enum DType;

constexpr Named<Order> kOrders[] = {{"stream", Order::kStream}, {"halves", Order::kHalves}};
constexpr DType kBytes[] = {kUInt8}, kIntegerCodes[] = {kUInt8, kInt8};
constexpr DType kCodes[] = {kUInt8, kInt8, kFloat8E4M3, kFloat8E5M2};

Packing read_packing(const Checks& checks, const View& x, int64_t bits, std::string_view order) {
  if (x.rank() == 0) checks.refuse("the input has no dimensions, but codes are packed along the last");
  if (bits < 1 || bits > 8) checks.refuse("bits is ", bits, ", but must be in [1, 8]");
  const Packing packing{static_cast<int>(bits), checks.parse("order", order, kOrders)};
  if (packing.order == Order::kHalves && bits != 4)
    checks.refuse("bits is ", bits, ", but 'halves' packs only 4");
  return packing;
}

void set_rows(const Checks& checks, Job& job, int64_t rows, int64_t length) {
  if (job.packing.order == Order::kHalves && length % kHalvesBlock != 0) {
    checks.refuse("a row has ", length, " codes, but 'halves' needs a multiple of ", kHalvesBlock);
  }
  job.size = rows * length;
  job.packing.row = length;
}

int64_t rows_of(const View& x) { return View{.sizes = x.sizes.first(x.rank() - 1)}.size(); }

}  // namespace

Job make_job(const PackArguments& a) {
  Job job;
  Planner planner(job, Op::kPack, "pack", a.codes, kCodes);
  job.packing = read_packing(planner, a.codes, a.bits, a.order);
  job.streams.out_dtype = kUInt8;
  set_rows(planner, job, rows_of(a.codes), a.codes.sizes.back());
  if (a.bits < 8 && is_float8(a.codes.dtype))
    planner.refuse("bits is ", a.bits, ", but ", a.codes.dtype, " has 8");
  // An int8 tensor may hold two's complement codes or biased ones.
  if (a.bits < 8) planner.expect_within("codes", &a.codes, -(1 << (a.bits - 1)), (1 << a.bits) - 1);
  return job;
}

Job make_job(const UnpackArguments& a) {
  Job job;
  Planner planner(job, Op::kUnpack, "unpack", a.packed, kBytes);
  job.packing = read_packing(planner, a.packed, a.bits, a.order);
  planner.output(a.dtype, kIntegerCodes);
  job.packing.is_signed = job.streams.out_dtype == kInt8;
  const int64_t bytes = a.packed.sizes.back(), most = bytes * 8 / a.bits, length = a.length.value_or(most);
  if (length < 0 || length > most || ceil_div(length * a.bits, 8) != bytes) {
    planner.refuse("rows of ", length, " codes do not pack into ", bytes, " bytes at ", a.bits, " bits each");
  }
  set_rows(planner, job, rows_of(a.packed), length);
  return job;
}

}  // namespace qk::plan
