// Where the words of blocks.cu's strips lie. Strips and blocks are counted in memory order.
#pragma once

#include "core/block_job.h"
#include "cuda/divisor.cuh"
#include "cuda/word.cuh"

namespace qk::cuda {

// What a thread needs to know of its block. Its elements are `pitch` apart if it has only one side.
struct BlockPlace {
  int64_t index, origin, pitch;
  bool is_spare;
};

// Of aligned Rectangles. A *panel* is the strips that lie side by side.
struct Strips {
  explicit Strips(const Job& job, const Rectangles& blocks)
      : count(job.size / blocks.strip()),
        words(blocks.strip() / kMaskBits),
        columns(blocks.width == 1),
        halves(blocks.width == kHalfWord),
        pitch_(blocks.pitch() / kMaskBits),
        in_row_(words / blocks.height),
        in_panel_(blocks.across / blocks.abreast()),
        to_next_row_(pitch_ - in_row_.value()),
        to_next_panel_((blocks.height - 1) * pitch_) {}

  // A function that gives the index of the strip's word n.
  __device__ auto words_of(unsigned strip) const {
    return [this, first = first_word(strip)](unsigned n) {
      return first + n + in_row_.quotient(n) * to_next_row_;
    };
  }

  __device__ BlockPlace block(unsigned strip, int part) const {
    const int64_t origin = int64_t{first_word(strip)} * kMaskBits;
    if (columns)
      return {int64_t{strip} * kWarp + lane_index(), origin + lane_index(), int64_t{pitch_} * kMaskBits};
    return {halves ? strip * 2 + part : strip, origin + part * kHalfWord, 1};
  }

  unsigned count, words;
  bool columns, halves;

 private:
  __device__ unsigned first_word(unsigned strip) const {
    return strip * unsigned(in_row_.value()) + in_panel_.quotient(strip) * to_next_panel_;
  }

  unsigned pitch_;
  Divisor in_row_, in_panel_;             // a strip's words, and a panel's strips
  unsigned to_next_row_, to_next_panel_;  // from the end of one
};

// Of blocks of any shape. The tensor is a row of *segments*, one for each pass of its innermost loop, and
// each is padded to whole words. A strip is one block, or up to 32 columns from one segment.
class RaggedStrips {
 public:
  explicit RaggedStrips(const Job& job)
      : columns(job.nest.loops[job.nest.depth - 1].stride[0] != 0),
        blocks_(job.nest),
        members_(job.nest, true),
        length_(job.nest.loops[job.nest.depth - 1].extent),
        padded_(ceil_div(length_.value(), kMaskBits)) {
    const int64_t blocks = job.observation.groups;
    count = columns ? blocks / length_.value() * padded_.value() : blocks;
    words = job.size / length_.value() * padded_.value() / count;
  }

  // Columns go along a segment from strip to strip, and any other block does so from word to word.
  __device__ auto words_of(unsigned strip) const {
    const unsigned length = length_.value(), own_column = columns ? padded_.take_digit(strip) : 0;
    return [=, this, origin = blocks_.of(columns ? strip * length : strip)](unsigned n) {
      const unsigned column = columns ? own_column : padded_.take_digit(n);
      const unsigned start = origin + members_.of(columns ? n : n * length);
      return RaggedWord{start + column * kMaskBits, at_most<unsigned>(length - column * kMaskBits, kMaskBits),
                        length_.quotient(start) * unsigned(padded_.value()) + column};
    };
  }

  __device__ BlockPlace block(unsigned strip, int) const {
    unsigned index = strip;
    if (!columns) return {index, blocks_.of(index), 1};
    const unsigned length = length_.value(), column = padded_.take_digit(index) * kMaskBits + lane_index();
    index = index * length + at_most(column, length - 1);
    return {index, blocks_.of(index), blocks_.within, column >= length};
  }

  // Word `index` of the mask, from the padded words' flags.
  __device__ uint32_t packed(const uint32_t* flags, unsigned index, unsigned size) const {
    const unsigned length = length_.value(), begin = index * kMaskBits,
                   end = at_most(begin + kMaskBits, size);
    uint32_t bits = 0;
    for (unsigned at = begin, taken; at < end; at += taken) {
      unsigned segment = at;
      const unsigned column = length_.take_digit(segment), bit = column % kMaskBits;
      taken = at_most(at_most(length - column, end - at), unsigned(kMaskBits) - bit);
      const uint32_t own = flags[segment * unsigned(padded_.value()) + column / kMaskBits] >> bit;
      bits |= (own & ~0u >> (kMaskBits - taken)) << (at - begin);
    }
    return bits;
  }

  unsigned count, words;
  bool columns;
  static constexpr bool halves = false;

 private:
  Origins<Divisor> blocks_, members_;
  Divisor length_, padded_;  // of a segment, in elements and in words
};

}  // namespace qk::cuda
