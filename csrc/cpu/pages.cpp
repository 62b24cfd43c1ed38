#include "cpu/pages.h"

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace qk::cpu {
namespace {

std::atomic<bool> huge_pages_allowed = true;

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  // A smaller buffer holds few whole huge pages, and the system call would add a tenth to filling it.
  if (bytes < int64_t{4 * kHugePage} || !huge_pages_allowed.load(std::memory_order_relaxed)) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage, last = (begin + bytes) & -kHugePage;
  // A kernel without huge pages refuses, and the buffer is as good as it was.
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void allow_huge_pages(bool allowed) { huge_pages_allowed = allowed; }

}  // namespace qk::cpu
