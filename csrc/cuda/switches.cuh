// fake_quant's gate, activation and choice of division, which are the same for a whole call.
#pragma once

#include <cuda_runtime.h>

#include "core/job.h"

namespace qk::cuda {

// The gate is read here, and not at the launch, so that a captured graph obeys it.
__device__ __forceinline__ Options behind_gate(Options options, const Parameter& gate) {
  if (gate.data) options.bypass = !gate.is_set();
  return options;
}

// Calls visit(options) with switches as constants, so that the usual cases test none for each element. Unless
// kAll is set, that is only the gate and the clamp, which makes less code.
template <bool kAll = true, class Visitor>
__device__ __forceinline__ void visit_switches(const Options& options, Visitor&& visit) {
  const auto with = [&](bool bypass, bool relu, bool clamps, bool divide) {
    Options known = options;
    known.bypass = bypass;
    known.relu = relu;
    known.clamps = clamps;
    known.divide = divide;
    return known;
  };
  if (options.bypass) return visit(with(true, options.relu, options.clamps, false));
  if (options.clamps) return visit(with(false, false, true, options.divide));
  if constexpr (!kAll) {
    return visit(with(false, options.relu, false, options.divide));
  } else {
    if (options.divide) return visit(with(false, options.relu, false, true));
    if (options.relu) return visit(with(false, true, false, false));
    visit(with(false, false, false, false));
  }
}

}  // namespace qk::cuda
