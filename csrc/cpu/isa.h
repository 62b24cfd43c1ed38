// The instruction sets that the kernels were compiled for, and the choice among them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace qk {
struct Job;
}

namespace qk::cpu {

struct RangeKernels;
struct BatchKernels;
struct Work;

struct Isa {
  std::string_view name;
  void (*run_items)(const Work&, int64_t begin, int64_t end);
  void (*fold_gradients)(const Job&, int64_t first_row, int64_t last_row);
  const BatchKernels* batches;
  const RangeKernels* ranges;
  std::string_view missing;  // why it cannot run here; empty if it can
};

// Best first. The last, "scalar", is never missing.
std::span<const Isa> isas();

// The best that can run here, unless another was chosen.
const Isa& active_isa();

// Chooses for the whole process. Throws std::runtime_error if the name is unknown, or that ISA is missing.
void choose_isa(std::string_view name);

}  // namespace qk::cpu
