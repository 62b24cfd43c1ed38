// An observer's step, and the fake_quant that may follow it.
#pragma once

#include "cpu/run.h"

namespace qk::cpu {

void observe(const Job& job, const Threads& threads);

}  // namespace qk::cpu
