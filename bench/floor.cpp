// The least that an op could do: read every byte of its input, and write every byte of its output. It has the
// kernels' prefetches, pages and stores, and no arithmetic but the XOR that keeps each load alive.

#include <sys/mman.h>

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

#ifdef __AVX512F__
constexpr int kRegister = 64;
#elif defined(__AVX2__)
constexpr int kRegister = 32;
#else
constexpr int kRegister = 16;
#endif
using Register = long long __attribute__((vector_size(kRegister)));

constexpr int kLine = 64, kLookahead = 512;

void store(char* to, Register value, [[maybe_unused]] bool past_cache) {
#ifdef __AVX512F__
  if (past_cache) return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), value);
#elif defined(__AVX2__)
  if (past_cache) return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), value);
#endif
  std::memcpy(to, &value, kRegister);
}

// kIn and kOut are the elements' sizes. Each turn takes 64 elements, and so whole lines.
template <int kIn, int kOut>
void move(const char* x, char* out, int64_t size, bool past_cache, int threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t at = 0; at < size / kLine * kLine; at += kLine) {
    for (int i = 0; i < kIn; ++i) __builtin_prefetch(x + (at + kLookahead) * kIn + i * kLine);
    for (int i = 0; i < kOut && !past_cache; ++i)
      __builtin_prefetch(out + (at + kLookahead) * kOut + i * kLine);
    Register sum = {};
    for (int i = 0; i < kIn * kLine; i += kRegister) {
      Register value;
      std::memcpy(&value, x + at * kIn + i, kRegister);
      sum ^= value;
    }
    for (int i = 0; i < kOut * kLine; i += kRegister) store(out + at * kOut + i, sum, past_cache);
  }
}

void advise_huge_pages(char* out, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(out), first = (begin + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), ((begin + bytes) & -kHugePage) - first, MADV_HUGEPAGE);
}

}  // namespace

extern "C" void move_bytes(const char* x, char* out, int64_t size, int in_bytes, int out_bytes,
                           bool huge_pages, bool past_cache, int threads) {
  static constexpr decltype(&move<1, 1>) kLoops[3][3] = {{move<1, 1>, move<1, 2>, move<1, 4>},
                                                         {move<2, 1>, move<2, 2>, move<2, 4>},
                                                         {move<4, 1>, move<4, 2>, move<4, 4>}};
  if (huge_pages) advise_huge_pages(out, size * out_bytes);
  kLoops[in_bytes / 2][out_bytes / 2](x, out, size, past_cache, threads);
}
