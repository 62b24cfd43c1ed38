#include "cpu/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace qk::cpu {

#define QK_DECLARE_ISA(name)                         \
  namespace name {                                   \
  void run_items(const Work&, int64_t, int64_t);     \
  void fold_gradients(const Job&, int64_t, int64_t); \
  extern const BatchKernels kBatchKernels;           \
  extern const RangeKernels kRangeKernels;           \
  }
QK_DECLARE_ISA(avx512)
QK_DECLARE_ISA(avx2)
QK_DECLARE_ISA(neon)
QK_DECLARE_ISA(scalar)

#define QK_KERNELS_OF(name) name::run_items, name::fold_gradients, &name::kBatchKernels, &name::kRangeKernels

namespace {

#ifdef __x86_64__
// __builtin_cpu_supports also asks whether the operating system saves the registers.
bool has_avx2() {
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  return __builtin_cpu_supports("avx2") && (ecx & bit_F16C);
}

bool has_avx512() {
#ifdef QK_EMULATED_INTRINSICS
  return has_avx2();
#else
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#endif
}
#endif

std::atomic<const Isa*>& active() {
  static std::atomic<const Isa*> isa = &*std::ranges::find(isas(), "", &Isa::missing);
  return isa;
}

}  // namespace

std::span<const Isa> isas() {
  static const Isa all[] = {
#ifdef __x86_64__
      {"avx512", QK_KERNELS_OF(avx512), has_avx512() ? "" : "this processor lacks AVX-512 F, DQ, BW or VL"},
      {"avx2", QK_KERNELS_OF(avx2), has_avx2() ? "" : "this processor lacks AVX2 or F16C"},
#else
      {.name = "avx512", .missing = "it needs an x86-64 processor"},
      {.name = "avx2", .missing = "it needs an x86-64 processor"},
#endif
#ifdef __aarch64__
      {"neon", QK_KERNELS_OF(neon), ""},
#else
      {.name = "neon", .missing = "it needs an AArch64 processor"},
#endif
      {"scalar", QK_KERNELS_OF(scalar), ""},
  };
  return all;
}

const Isa& active_isa() { return *active().load(std::memory_order_relaxed); }

void choose_isa(std::string_view name) {
  const auto isa = std::ranges::find(isas(), name, &Isa::name);
  if (isa != isas().end() && isa->missing.empty()) return active().store(&*isa, std::memory_order_relaxed);

  std::string message = "cannot use the ISA '" + std::string(name) + "': ";
  message.append(isa == isas().end() ? "there is none of that name" : isa->missing)
      .append(". Available here:");
  for (const Isa& other : isas()) {
    if (other.missing.empty()) message.append(" ").append(other.name);
  }
  throw std::runtime_error(message);
}

}  // namespace qk::cpu
