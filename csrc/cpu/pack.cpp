#include "cpu/pack.h"

#include <algorithm>
#include <array>
#include <utility>

namespace qk::cpu {
namespace {

// Groups [begin, end), counted over all rows. With the width a constant, a whole group takes one load, one
// store and about ten operations, so every ISA runs this same code.
template <bool kPacks, Order kOrder, int kBits>
QK_FLATTEN void move_groups(const Job& job, int64_t begin, int64_t end) {
  const Packing packing{kBits, kOrder, job.packing.is_signed, job.packing.row};
  const int64_t groups = packing.row_groups(), whole = packing.row / kGroupCodes;
  for (int64_t row = begin / groups; row * groups < end; ++row) {
    const int64_t codes = row * packing.row, bytes = row * packing.row_bytes();
    const uint8_t* from = static_cast<const uint8_t*>(job.streams.x) + (kPacks ? codes : bytes);
    uint8_t* to = static_cast<uint8_t*>(job.streams.out) + (kPacks ? bytes : codes);
    const auto move = [&](int64_t group, int count) {
      kPacks ? packing.pack(from, to, group, count) : packing.unpack(from, to, group, count);
    };
    const int64_t last = std::min(end - row * groups, groups);
    int64_t group = std::max<int64_t>(begin - row * groups, 0);
    for (const int64_t stop = std::min(last, whole); group < stop; ++group) move(group, kGroupCodes);
    if (group < last) move(group, packing.codes_in(group));
  }
}

template <bool kPacks, int... kLess>
auto loop_for(const Packing& packing, std::integer_sequence<int, kLess...>) {
  static constexpr std::array kStreams{move_groups<kPacks, Order::kStream, kLess + 1>...};
  return packing.order == Order::kHalves ? move_groups<kPacks, Order::kHalves, 4>
                                         : kStreams[packing.bits - 1];
}

}  // namespace

void run_packing(const Job& job, const Threads& threads) {
  constexpr std::make_integer_sequence<int, 8> kWidths;
  const Packing& packing = job.packing;
  const auto loop =
      job.op == Op::kPack ? loop_for<true>(packing, kWidths) : loop_for<false>(packing, kWidths);
  threads.for_each(0, job.size / packing.row * packing.row_groups(), kThreadElements / kGroupCodes,
                   [&](int64_t begin, int64_t end) { loop(job, begin, end); });
}

}  // namespace qk::cpu
