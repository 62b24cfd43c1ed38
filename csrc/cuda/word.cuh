// A thread's *word*: the 32 neighbours that one word of the mask stands for, in shared memory. A warp moves
// its words together, so that neighbouring threads still touch neighbouring bytes. The whole warp must call
// load(), store() and transpose().
#pragma once

#include "core/block_job.h"
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace qk::cuda {

// A word that may start anywhere, and have fewer than 32 elements. Its flags go to a word of their own.
struct RaggedWord {
  unsigned first, count, flags;
};

template <class Stored>
class Word {
 public:
  static constexpr int kCount = kPerUnit<Stored>, kUnits = kMaskBits / kCount;

  // A spare thread takes a copy of another's word, which is not its own to store.
  __device__ __forceinline__ void load(const void* x, unsigned index, bool is_own) {
    const Raw* const from = static_cast<const Raw*>(x);
    move<kUnits>(index, [&](Raw& staged, unsigned word, int k) { staged = from[word * kUnits + k]; });
    index_ = is_own ? index : kAbsent;
  }
  // Element is Stored, or a byte after set_codes().
  template <class Element>
  __device__ __forceinline__ void store(void* out, unsigned) const {
    constexpr int kMoved = kMaskBits / kPerUnit<Element>;
    move<kMoved>(index_, [&](const Raw& staged, unsigned word, int k) {
      if (word != kAbsent) static_cast<Raw*>(out)[word * kMoved + k] = staged;
    });
  }

  // The same element by element. The last is repeated to fill the word, which changes no range.
  __device__ __forceinline__ void load(const void* x, RaggedWord word, bool is_own) {
    __syncwarp();
#pragma unroll 1
    for (int batch = 0; batch < kWarp; batch += kHalfWord) {
      Stored held[kHalfWord];  // so that their loads overlap
#pragma unroll
      for (int k = 0; k < kHalfWord; ++k) {
        const unsigned last = __shfl_sync(kAllLanes, word.count - 1, batch + k);
        const unsigned first = __shfl_sync(kAllLanes, word.first, batch + k);
        held[k] = static_cast<const Stored*>(x)[first + at_most<unsigned>(lane_index(), last)];
      }
#pragma unroll
      for (int k = 0; k < kHalfWord; ++k) element<Stored>(batch + k) = held[k];
    }
    __syncwarp();
    index_ = is_own ? word.flags : kAbsent;
  }
  template <class Element>
  __device__ __forceinline__ void store(void* out, RaggedWord word) const {
    __syncwarp();
#pragma unroll 8
    for (int owner = 0; owner < kWarp; ++owner) {
      const unsigned count = __shfl_sync(kAllLanes, index_ == kAbsent ? 0 : word.count, owner);
      const unsigned index = __shfl_sync(kAllLanes, word.first, owner) + lane_index();
      if (unsigned(lane_index()) < count) static_cast<Element*>(out)[index] = element<Element>(owner);
    }
  }

  __device__ void store_flags(uint32_t* mask, uint32_t flags) const {
    if (index_ != kAbsent) mask[index_] = flags;
  }

  __device__ Unit<Stored> unit(int k) const { return same_bytes<Unit<Stored>>(Raw(slot(lane_index(), k))); }
  __device__ void set_unit(int k, const Unit<Stored>& unit) const {
    slot(lane_index(), k) = same_bytes<Raw>(unit);
  }
  // Codes are shorter than elements, so they overwrite only units up to k.
  __device__ void set_codes(int k, const Unit<uint8_t, kCount>& codes) const {
    for (int i = 0; i < kCount / 4; ++i) four_bytes(lane_index(), k * (kCount / 4) + i) = codes.words[i];
  }

  // Element k of lane i's word changes places with element i of lane k's.
  template <class Element>
  __device__ __forceinline__ void transpose() const {
    constexpr int kSize = sizeof(Element), kPer = 4 / kSize, kMoved = kMaskBits / kPerUnit<Element>;
    const unsigned lane = lane_index(), within = lane % kPer;
    // This lane's element of each of two words, side by side.
    const auto pair = [&](int row) {
      const uint32_t selector = kSize == 2 ? 0x5410 + 0x2222 * within : 0x40 + 0x11 * within;
      return __byte_perm(four_bytes(row, lane / kPer), four_bytes(row + 1, lane / kPer), selector);
    };
    Raw column[kMoved];
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kMaskBits; row += kPer) {
      column[row / kPer / 4].words[row / kPer % 4] = kSize == 4 ? four_bytes(row, lane)
                                                     : kSize == 2
                                                         ? pair(row)
                                                         : __byte_perm(pair(row), pair(row + 2), 0x5410);
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kMoved; ++k) slot(lane, k) = column[k];
  }

  __device__ __forceinline__ void include_in(Range<float>& range, int first, int units,
                                             bool both_ends) const {
    if (both_ends) {
      for (int k = 0; k < units; ++k) {
        const Unit<Stored> x = unit(first + k);
        for (int i = 0; i < kCount; ++i) range.include_any(roughly(x, i));
      }
      range = {own_bits(reinterpret<uint32_t>(range.min)), own_bits(reinterpret<uint32_t>(range.max))};
      return;
    }
    uint32_t most = 0;  // as integers, magnitudes keep their order, and NaN lies above them all
    for (int k = 0; k < units; ++k) {
      const Unit<Stored> x = unit(first + k);
      for (int i = 0; i < kCount; ++i) most = at_least(most, reinterpret<uint32_t>(roughly(x, i)) << 1);
    }
    range.include_any(own_bits(most >> 1));
  }

 private:
  using Raw = Unit<uint32_t>;

  static constexpr unsigned kAbsent = ~0u;
  static constexpr bool kPairs = std::is_same_v<Stored, BFloat16>;

  // Element i. Below a bfloat16 may lie its neighbour's bits, which can only break ties, or make an infinity
  // into NaN. Either of those spoils a block.
  static __device__ float roughly(const Unit<Stored>& x, int i) {
    if constexpr (kPairs) return reinterpret<float>(x.words[i / 2] << (i % 2 ? 0 : 16));
    return x.at(i);
  }
  static __device__ float own_bits(uint32_t bits) {
    return reinterpret<float>(kPairs ? bits & 0xFFFF0000 : bits);
  }

  // A spare unit after each word puts the same unit of neighbouring words in different banks.
  static __device__ Raw& slot(int lane, int k) {
    __shared__ Raw stage[kBlockThreads][kUnits + 1];
    return stage[threadIdx.x / kWarp * kWarp + lane][k];
  }
  static __device__ uint32_t& four_bytes(int lane, unsigned i) { return slot(lane, i / 4).words[i % 4]; }

  // This lane's element of the owner's word.
  template <class Element>
  static __device__ Element& element(int owner) {
    return reinterpret_cast<Element*>(&slot(owner, 0))[lane_index()];
  }

  // Calls move_unit(where it is staged, its word's index, k) for this thread's share of the warp's units.
  template <int kMoved, class Move>
  static __device__ __forceinline__ void move(unsigned index, Move move_unit) {
    const unsigned k = unsigned(lane_index()) % kMoved;
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kMoved; ++round) {
      const int owner = round * (kWarp / kMoved) + unsigned(lane_index()) / kMoved;
      move_unit(slot(owner, k), __shfl_sync(kAllLanes, index, owner), k);
    }
    __syncwarp();
  }

  unsigned index_ = kAbsent;
};

// The same exchange for one bit of each element. Each step swaps two opposite quarters of every square.
__device__ __forceinline__ uint32_t transposed(uint32_t flags) {
#pragma unroll
  for (int side = kWarp / 2; side > 0; side /= 2) {
    const uint32_t low = ~0u / ((1u << side) + 1), other = __shfl_xor_sync(kAllLanes, flags, side);
    flags =
        lane_index() & side ? (flags & ~low) | (other >> side & low) : (flags & low) | (other << side & ~low);
  }
  return flags;
}

}  // namespace qk::cuda
