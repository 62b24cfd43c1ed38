// The CPU back end's entry point.
#pragma once

#include "core/ieee.h"
#include "core/job.h"

namespace qk::cpu {

inline constexpr int64_t kThreadElements = 1 << 16;  // about 10 microseconds of work

// The caller's thread pool.
struct Threads {
  using Task = void (*)(int64_t begin, int64_t end, void* context);

  int (*count)();
  // Covers [begin, end) with calls to `task`, of at least `grain` indices each, and waits for them.
  void (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Task task, void* context);

  // The same for body(begin, end), with each thread in IEEE mode.
  template <class Body>
  void for_each(int64_t begin, int64_t end, int64_t grain, Body body) const {
    const Task task = [](int64_t first, int64_t last, void* context) {
      const IeeeScope ieee;
      (*static_cast<Body*>(context))(first, last);
    };
    if (end - begin <= grain) return task(begin, end, &body);
    parallel_for(begin, end, grain, task, &body);
  }
};

inline constexpr Threads kOneThread = {[] { return 1; },
                                       [](int64_t begin, int64_t end, int64_t, Threads::Task task,
                                          void* context) { task(begin, end, context); }};

void run(const Job& job, const Threads& threads);

// The part of that which goes element by element, for a job that has all of its parameters.
void run_formula(const Job& job, const Threads& threads);

}  // namespace qk::cpu
