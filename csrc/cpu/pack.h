// Op::kPack and Op::kUnpack, on the CPU.
#pragma once

#include "cpu/run.h"

namespace qk::cpu {

void run_packing(const Job& job, const Threads& threads);

}  // namespace qk::cpu
