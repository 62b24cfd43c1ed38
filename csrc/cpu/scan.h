// Finds the range of each group, for an observer or a block format.
//
// Where groups follow one another in memory (channels of a weight, tokens, blocks), the tensor is cut into
// bands of whole groups, and each band is scanned and then quantized while it is still in the cache.
// Otherwise the tensor is one band, and is read twice.
#pragma once

#include <functional>

#include "cpu/ranges.h"
#include "cpu/run.h"

namespace qk::cpu {

// Calls then(band, its ranges, the threads that it may use) for each band, which is a job of its own.
void scan(const Job& job, const Threads& threads,
          const std::function<void(const Job&, Ranges&, const Threads&)>& then);

}  // namespace qk::cpu
