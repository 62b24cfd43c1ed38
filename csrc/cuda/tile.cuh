// A warp's tile: four rows of 128 elements, of which each thread works on a pack in every row.
//
// Global memory is always moved 16 bytes to a thread, with neighbouring threads on neighbouring bytes. For
// 32-bit elements that is a pack. Narrower ones are dealt out into packs through shared memory.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace qk::cuda {

inline constexpr int kRows = 4;
inline constexpr int kRowLength = kWarp * kPack;
inline constexpr int kTileSize = kRows * kRowLength;

template <class T>
struct Patch {
  T at[kRows][kPack];
};

// A Patch<bool> in one register, with a byte for each row.
struct Flags {
  uint32_t bits = 0;

  __device__ bool at(int i, int j) const { return bits >> (i * 8 + j) & 1; }
  __device__ void set(int i, int j, bool flag) { bits |= flag ? 1u << (i * 8 + j) : 0; }
};

// The same value, but one that the compiler has to keep. To save a register, it might otherwise work it out
// again at each turn of a loop.
__device__ __forceinline__ uint64_t kept(uint64_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(value));
#endif
  return value;
}

// Streams that a warp can wind on to its own elements, and then reach those with short indices.
struct TiledStreams : Streams {
  explicit TiledStreams(const Streams& s)
      : Streams(s),
        in_shift(std::countr_zero<unsigned>(size_of(in_dtype))),
        out_bytes(out ? size_of(out_dtype) * (half_block == HalfBlock::kNo ? 1 : 2) : 0) {}

  // `index` starts a word of the mask.
  __device__ __forceinline__ Streams from(uint64_t index) const {
    Streams s = *this;
    s.x = static_cast<const char*>(x) + kept(index << in_shift);
    if (second) s.second = static_cast<const char*>(second) + (index << in_shift);
    s.out = static_cast<char*>(out) + kept(index * out_bytes);
    if (mask) s.mask += index / kMaskBits;
    if (codes) s.codes += index, s.has_code += index / kMaskBits;
    return s;
  }

  unsigned in_shift, out_bytes;  // an input element has 2^in_shift bytes
};

// Its loads and stores take streams that have been wound on to begin().
class Tile {
 public:
  // The first of a warp's tiles. Rows start `pitch` apart, and those from `begin + length` on are left out.
  __device__ Tile(int64_t begin, ShortIndex pitch, ShortIndex length)
      : begin_(begin), pitch_(pitch), length_(length) {}

  __device__ void advance() { offset_ += kRows * pitch_; }
  __device__ bool has_row(int row) const { return row_offset(row) < length_; }
  __device__ int64_t begin() const { return begin_; }
  // Counted from begin().
  __device__ ShortIndex pack_offset(int row) const { return row_offset(row) + lane_index() * kPack; }

  template <class T>
  __device__ __forceinline__ Patch<T> load(const void* data, DType dtype) const {
    Patch<T> patch;
    visit_stored<T>(dtype, [&]<class Stored>(Stored) {
      Unit<Stored, kPack> packs[kRows] = {};
      load_packs(static_cast<const Stored*>(data), packs);
      for (int row = 0; row < kRows; ++row) {
        for (int i = 0; i < kPack; ++i) patch.at[row][i] = packs[row].at(i);
      }
    });
    return patch;
  }

  // Starts the first 4 KB of the warp's tiles on their way into the L2 cache, which takes no registers.
  __device__ __forceinline__ void prefetch([[maybe_unused]] const TiledStreams& whole) const {
#ifdef __CUDA_ARCH__
    constexpr unsigned kPiece = 2 * kSectorBytes;
    for (unsigned first = 0; first < 2 * kWarp; first += kWarp) {
      const unsigned element = (first + lane_index()) * kPiece >> whole.in_shift, row = element / kRowLength;
      const uint64_t byte = uint64_t(begin_ + row_offset(row) + element % kRowLength) << whole.in_shift;
      if (has_row(row))
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(whole.x) + byte));
    }
#endif
  }

  // Only cast_deq has half blocks.
  template <bool kHalfBlocks, class T>
  __device__ __forceinline__ void store(const Streams& s, DType dtype, const Patch<T>& patch) const {
    visit_stored<T>(dtype, [&]<class Stored>(Stored) {
      Unit<Stored, kPack> packs[kRows];
      for (int row = 0; row < kRows; ++row) packs[row] = Unit<Stored, kPack>::of(patch.at[row]);
      store_packs<kHalfBlocks>(s, packs);
    });
  }

  __device__ __forceinline__ Flags load_mask(const uint32_t* mask) const {
    Flags flags;
    for (int row = 0; row < kRows; ++row) {
      const uint32_t word = has_row(row) ? mask[pack_offset(row) / kMaskBits] : 0;
      flags.bits |= (word >> (lane_index() * kPack % kMaskBits) & 0xF) << (row * 8);
    }
    return flags;
  }

  // Eight lanes share a word in each row. Pairs of them first join their flags into bytes. The four pairs
  // then transpose those, in two steps, so that pair k holds the whole word of row k.
  __device__ __forceinline__ void store_mask(uint32_t* mask, Flags flags) const {
    const int lane = lane_index(), row = lane / 2 % kRows;
    uint32_t word = flags.bits << (lane % 2 * kPack);
    word |= __shfl_xor_sync(kAllLanes, word, 1);
    word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), lane & 2 ? 0x3715 : 0x6240);
    word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 4), lane & 4 ? 0x3276 : 0x5410);
    if (lane % 2 == 0 && has_row(row)) mask[pack_offset(row) / kMaskBits] = word;
  }

 private:
  __device__ ShortIndex row_offset(int row) const { return offset_ + row * pitch_; }

  // Room for this warp's tile at two bytes an element.
  static __device__ uint4* stage() {
    __shared__ uint4 stages[kBlockWarps][kTileSize * 2 / sizeof(uint4)];
    return stages[threadIdx.x / kWarp];
  }
  template <class Stored>
  static __device__ Unit<Stored, kPack>& staged_pack(int row) {
    return reinterpret_cast<Unit<Stored, kPack>*>(stage())[row * kWarp + lane_index()];
  }

  // Calls move(unit, whether its row exists, its offset) for this thread's 16-byte units of the staged tile.
  template <class Stored, class Move>
  __device__ __forceinline__ void for_each_unit(Move move) const {
    constexpr unsigned kPerRow = kRowLength / kPerUnit<Stored>;
    for (unsigned turn = 0; turn < kRows * kPerRow / kWarp; ++turn) {
      const unsigned unit = turn * kWarp + lane_index(), row = unit / kPerRow;
      move(stage()[unit], has_row(row), row_offset(row) + unit % kPerRow * kPerUnit<Stored>);
    }
  }

  template <class Stored>
  __device__ __forceinline__ void load_packs(const Stored* data, Unit<Stored, kPack> (&packs)[kRows]) const {
    if constexpr (sizeof(Stored) < 4) {
      __syncwarp();  // every lane has finished with the stage
      for_each_unit<Stored>([&](uint4& unit, bool exists, ShortIndex offset) {
        unit = exists ? *reinterpret_cast<const uint4*>(data + offset) : uint4{};
      });
      __syncwarp();
      for (int row = 0; row < kRows; ++row) packs[row] = staged_pack<Stored>(row);
    } else {
      for (int row = 0; row < kRows; ++row) {
        if (has_row(row)) packs[row] = *reinterpret_cast<const Unit<Stored, kPack>*>(data + pack_offset(row));
      }
    }
  }

  template <bool kHalfBlocks, class Stored>
  __device__ __forceinline__ void store_packs(const Streams& s,
                                              const Unit<Stored, kPack> (&packs)[kRows]) const {
    Stored* data = static_cast<Stored*>(s.out);
    if constexpr (sizeof(Stored) < 4) {
      __syncwarp();
      for (int row = 0; row < kRows; ++row) staged_pack<Stored>(row) = packs[row];
      __syncwarp();
      for_each_unit<Stored>([&](const uint4& unit, bool exists, ShortIndex offset) {
        if (!exists) return;
        const ShortIndex position = kHalfBlocks ? output_position(s, offset) : offset;
        *reinterpret_cast<uint4*>(data + position) = unit;
        if (kHalfBlocks && zeroes_other_half(s))
          *reinterpret_cast<uint4*>(data + (position ^ kHalfBlock)) = {};
      });
    } else {
      for (int row = 0; row < kRows; ++row) {
        if (has_row(row)) *reinterpret_cast<Unit<Stored, kPack>*>(data + pack_offset(row)) = packs[row];
      }
    }
  }

  int64_t begin_;
  ShortIndex pitch_, length_, offset_ = 0;
};

}  // namespace qk::cuda
