// Moves codes of a byte each to and from codes that lie side by side. Eight codes fill `bits` whole bytes, so
// the work goes in such groups, each within one 64-bit word.
#pragma once

#include <bit>

#include "core/lanes.h"

namespace qk {

static_assert(std::endian::native == std::endian::little);

enum class Order : uint8_t { kStream, kHalves };

inline constexpr int kGroupCodes = 8;
inline constexpr int kHalvesBlock = 32;

struct Packing {
  int bits = 8;
  Order order = Order::kStream;
  bool is_signed = false;  // unpack then extends each code's sign
  int64_t row = 0;         // in codes. Each row starts a byte, and zeros fill its last.

  QK_INLINE int64_t row_bytes() const { return (row * bits + 7) / 8; }
  QK_INLINE int64_t row_groups() const { return (row + kGroupCodes - 1) / kGroupCodes; }

  QK_INLINE int codes_in(int64_t group) const {
    return int(at_most(row - group * kGroupCodes, int64_t{kGroupCodes}));
  }

  // `codes` and `bytes` start the row, and `count` is codes_in(group).
  QK_INLINE void pack(const uint8_t* codes, uint8_t* bytes, int64_t group, int count) const {
    if (order == Order::kHalves) {
      const uint8_t* low = codes + first_of_halves(group);
      return write(bytes + 4 * group, 4, (read(low, 4) & kNibbles) | (read(low + kHalf, 4) & kNibbles) << 4);
    }
    // Each round closes the gap between the two halves of a field, and the fields double in size.
    uint64_t word = read(codes + group * kGroupCodes, count) & kBytes * low_bits(bits);
    for (int size = 1; size < kGroupCodes; size *= 2) {
      const uint64_t low = fields(size) * low_bits(8 * size);
      word = (word & low) | (word & ~low) >> size * (8 - bits);
    }
    write(bytes + group * bits, (count * bits + 7) / 8, word);
  }

  QK_INLINE void unpack(const uint8_t* bytes, uint8_t* codes, int64_t group, int count) const {
    if (order == Order::kHalves) {
      const uint64_t word = read(bytes + 4 * group, 4);
      write(codes + first_of_halves(group), 4, extended(word & kNibbles));
      return write(codes + first_of_halves(group) + kHalf, 4, extended(word >> 4 & kNibbles));
    }
    uint64_t word = read(bytes + group * bits, (count * bits + 7) / 8);
    for (int size = kGroupCodes / 2; size > 0; size /= 2) {
      const uint64_t low = fields(size) * low_bits(bits * size);
      word = (word & low) | (word >> bits * size & low) << 8 * size;
    }
    write(codes + group * kGroupCodes, count, extended(word));
  }

 private:
  static constexpr uint64_t kBytes = 0x0101010101010101, kNibbles = 0x0F * kBytes;
  static constexpr int kHalf = kHalvesBlock / 2;

  static QK_INLINE uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }
  // A 1 at the start of each field of 2 * size bytes.
  static QK_INLINE uint64_t fields(int size) {
    return size == 1 ? 0x0001000100010001 : size == 2 ? 0x0000000100000001 : 1;
  }

  // In halves, a group is four codes of a block's first half and the same four of its second.
  static QK_INLINE int64_t first_of_halves(int64_t group) { return group / 4 * kHalvesBlock + group % 4 * 4; }

  QK_INLINE uint64_t extended(uint64_t codes) const {
    return is_signed ? codes | (codes >> (bits - 1) & kBytes) * (0xFF ^ low_bits(bits)) : codes;
  }

  static QK_INLINE uint64_t read(const uint8_t* from, int count) {
    uint64_t word = 0;
#ifdef __CUDA_ARCH__
    for (int i = 0; i < 8; ++i) word |= uint64_t{i < count ? from[i] : uint8_t{0}} << 8 * i;
#else
    __builtin_memcpy(&word, from, count);
#endif
    return word;
  }
  static QK_INLINE void write(uint8_t* to, int count, uint64_t word) {
#ifdef __CUDA_ARCH__
    for (int i = 0; i < 8; ++i) {
      if (i < count) to[i] = uint8_t(word >> 8 * i);
    }
#else
    __builtin_memcpy(to, &word, count);
#endif
  }
};

}  // namespace qk
