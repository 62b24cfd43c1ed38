// The ops for which scans_blocks() holds, on the CPU.
#pragma once

#include "cpu/run.h"

namespace qk::cpu {

void run_blocks(const Job& job, const Threads& threads);

}  // namespace qk::cpu
