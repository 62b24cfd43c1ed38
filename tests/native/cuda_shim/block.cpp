// Runs a block's threads as fibers. Each runs alone until its next barrier, and the order of the lanes and of
// the warps alternates, so a missing barrier shows as a wrong result.

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

namespace shim {
namespace {

constexpr int kLanes = 32;
constexpr int kMostThreads = 256;
constexpr size_t kStackBytes = 256 << 10;

enum class Stop { kWarpBarrier, kBlockBarrier, kEnd };

struct Fiber {
  ucontext_t context;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  Stop stop;
};

alignas(64) char stacks[kMostThreads][kStackBytes];
Fiber scheduler, fibers[kMostThreads];
const std::function<void()>* running;
uint64_t offered[kLanes], exchanged[kLanes];

// AddressSanitizer must be told of each change of stack.
void switch_fiber(Fiber& from, Fiber& to) {
  void* saved;
  __sanitizer_start_switch_fiber(&saved, to.stack, to.stack_bytes);
  swapcontext(&from.context, &to.context);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void yield(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  switch_fiber(fibers[threadIdx.x], scheduler);
}

void lane_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;; yield(Stop::kEnd)) (*running)();
}

void start_fiber(Fiber& fiber, char* stack) {
  getcontext(&fiber.context);
  fiber.stack = fiber.context.uc_stack.ss_sp = stack;
  fiber.stack_bytes = fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, lane_main, 0);
  fiber.context.uc_stack = {};  // or the sanitizer would forget the stack's red zones at every switch
}

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, message);
  std::abort();
}

// Calls advance(i) for each of `count` lanes or warps, which must all stop at one kind of place.
Stop advance_all(int count, bool backwards, auto advance) {
  const Stop stop = advance(backwards ? count - 1 : 0);
  for (int turn = 1; turn < count; ++turn) {
    if (advance(backwards ? count - 1 - turn : turn) != stop) {
      fail("some threads wait at a barrier that others never reach");
    }
  }
  return stop;
}

Stop advance_thread(int thread) {
  if (fibers[thread].stack == nullptr) start_fiber(fibers[thread], stacks[thread]);
  threadIdx.x = thread;
  switch_fiber(scheduler, fibers[thread]);
  return fibers[thread].stop;
}

// Through the warp's own barriers.
Stop advance_warp(int warp) {
  static bool backwards = false;
  backwards = !backwards;
  for (;; std::copy_n(offered, kLanes, exchanged)) {
    const Stop stop =
        advance_all(kLanes, backwards, [&](int lane) { return advance_thread(warp * kLanes + lane); });
    if (stop != Stop::kWarpBarrier) return stop;
  }
}

}  // namespace

void launch(const void*, unsigned blocks, unsigned threads, std::span<const std::byte>,
            const std::function<void()>& run_thread) {
  if (threads > kMostThreads || threads % kLanes != 0) fail("this size of block is not emulated");
  running = &run_thread;
  // The last block goes first, since no order is promised.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    static bool backwards = false;
    backwards = !backwards;
    while (advance_all(threads / kLanes, backwards, advance_warp) != Stop::kEnd) continue;
  }
}

void wait_for_block() { yield(Stop::kBlockBarrier); }

const uint64_t* exchange(unsigned lanes, uint64_t value) {
  if (lanes != 0xFFFFFFFF) fail("only whole warps are emulated");
  offered[threadIdx.x % kLanes] = value;
  yield(Stop::kWarpBarrier);
  return exchanged;
}

}  // namespace shim
