#include "cpu/walk.h"

#include <algorithm>
#include <cstring>

#include "cpu/partials.h"

namespace qk::cpu {
namespace {

int out_bytes(const Streams& s) { return size_of(s.out_dtype) * (s.half_block == HalfBlock::kNo ? 1 : 2); }

// The tensor's last few elements take the same code as the rest, in buffers padded with zeros.
void apply_to_tail(Kernel& kernel, Segment step, const Streams& s, int count, bool writes_mask) {
  double x[kStep] = {}, second[kStep] = {}, out[kStep];
  uint8_t codes[kStep];
  Streams padded = s;
  padded.x = std::memcpy(x, s.x, count * size_of(s.in_dtype));
  if (s.second) padded.second = std::memcpy(second, s.second, count * size_of(s.in_dtype));
  if (s.out) padded.out = out;
  if (s.codes) padded.codes = codes;
  if (s.keep_other_half) std::memcpy(out, s.out, count * out_bytes(s));
  padded.past_cache = false;
  kernel.apply(&step, 1, padded, 0);
  if (s.out) std::memcpy(s.out, out, count * out_bytes(s));
  if (s.mask && writes_mask) *s.mask &= (1u << count) - 1;
  if (!s.codes) return;
  std::memcpy(s.codes, codes, count);
  *s.has_code &= (1u << count) - 1;
}

}  // namespace

Streams advance(Streams s, int64_t elements) {
  const int64_t in_offset = elements * size_of(s.in_dtype);
  s.x = static_cast<const char*>(s.x) + in_offset;
  if (s.second) s.second = static_cast<const char*>(s.second) + in_offset;
  if (s.out) s.out = static_cast<char*>(s.out) + elements * out_bytes(s);
  if (s.mask) s.mask += elements / kMaskBits;
  if (s.codes) s.codes += elements, s.has_code += elements / kMaskBits;
  return s;
}

void walk(const Work& work, int64_t begin, int64_t end, Kernel& kernel, TileSums* sums) {
  Tile tile;
  for (int64_t index = begin; index < end; ++index) {
    const Item item = work.schedule.item(index);
    if (item.begin >= item.end) continue;
    if (tile.move(work.cells, item.origin, item.length)) kernel.fill_tables(work.cells, tile);

    // The processor foresees neither a new page nor a jump to the tile's next repeat.
    const bool jumps = item.stride > item.length && item.begin + item.stride < item.end;
    const int64_t lookahead = jumps ? item.stride : kLookahead;
    if (sums) Partials::clear(tile, sums);
    for (int64_t at = item.begin; at < item.end; at += item.stride) {
      const int64_t length = std::min(item.length, item.end - at), steps = length / kStep;
      kernel.apply(tile.segments, steps, advance(work.job.streams, at), lookahead);
      if (const int tail = length % kStep) {
        apply_to_tail(kernel, tile.step(steps), advance(work.job.streams, at + steps * kStep), tail,
                      work.job.op != Op::kStraightThrough && work.job.op != Op::kDecode);
      }
    }
    if (sums) work.partials->record(index, tile, sums);
  }
}

}  // namespace qk::cpu
