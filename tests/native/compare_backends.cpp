// Runs random jobs on every back end in this build, and compares each with the scalar one, which the Python
// tests hold to the reference. It prints a digest of the results, by which two builds can be compared.
//
// usage: compare_backends JOBS BACKEND...     where a back end is an ISA, or "cuda"

#include <cstdio>
#include <thread>

#include "cases.h"
#include "cpu/isa.h"
#include "cpu/run.h"
#include "cuda/run.h"

namespace {

using qk::DType;

constexpr int kThreads = 3;

// Ignores the grain, so that small jobs are split too.
void parallel_for(int64_t begin, int64_t end, int64_t, qk::cpu::Threads::Task task, void* context) {
  std::vector<std::jthread> threads;
  for (int t = 0; t < kThreads; ++t) {
    threads.emplace_back(task, begin + (end - begin) * t / kThreads,
                         begin + (end - begin) * (t + 1) / kThreads, context);
  }
}

struct Output {
  const char* name;
  DType dtype;
  Buffer buffer;

  Output(const char* label, DType type, int64_t count, int fill, size_t skew = 0)
      : name(label), dtype(type), buffer(count * size_of(type), skew) {
    buffer.fill(fill);
  }
  // A copy of one array of an observer's state.
  Output(const char* label, DType type, const Case& c, int array)
      : Output(label, type, c.job.observation.groups, 0) {
    if (c.state[array]) std::memcpy(buffer.data(), c.state[array], buffer.bytes());
  }

  template <class T>
  T* data() const {
    return count() > 0 ? reinterpret_cast<T*>(buffer.data()) : nullptr;
  }
  int64_t count() const { return buffer.bytes() / size_of(dtype); }
  double at(int64_t i) const { return qk::read_parameter<double>(buffer.data(), dtype, i); }
  uint64_t bits(int64_t i) const { return at(i) == at(i) ? qk::reinterpret<uint64_t>(at(i)) : 1; }
};

int64_t output_size(const qk::Job& job) {
  if (job.op == qk::Op::kTensorScale) return 1;
  if (job.op == qk::Op::kPack) return job.size / job.packing.row * job.packing.row_bytes();
  return job.size * (job.streams.half_block == qk::HalfBlock::kNo ? 1 : 2);
}

// block_quant's scales or offsets.
Output for_each_block(const char* label, const qk::Job& job, DType dtype) {
  const bool exists = job.op == qk::Op::kBlockQuant && dtype != DType::kNone;
  return {label, exists ? as_kernels_see(dtype) : DType::kUInt8, exists * job.observation.groups, 0x55};
}

struct Results {
  Output out, mask, codes, has_code, scale_sums, zero_point_sums, min, max, scale, zero_point, block_scale,
      block_offset, gain_gradient;

  Results(const Case& c, uint64_t seed)
      : out("out", c.job.streams.out_dtype, c.writes_out * output_size(c.job), 0x55,
            seed % 7 == 0 ? size_of(c.job.streams.out_dtype) : 0),
        mask("mask", DType::kUInt32, c.writes_mask ? qk::ceil_div(c.job.size, qk::kMaskBits) : 0, 0x55),
        codes("codes", DType::kUInt8, c.writes_codes * c.job.size, 0x55),
        has_code("has_code", DType::kUInt32, c.writes_codes * qk::ceil_div(c.job.size, qk::kMaskBits), 0x55),
        scale_sums("scale sums", DType::kFloat64, c.sum_counts[0], 0),
        zero_point_sums("zero point sums", DType::kFloat64, c.sum_counts[1], 0),
        min("min", DType::kFloat32, c, 0),
        max("max", DType::kFloat32, c, 1),
        scale("scale", DType::kFloat32, c, 2),
        zero_point("zero point", DType::kInt32, c, 3),
        block_scale(for_each_block("block scale", c.job, c.job.blocks.scale_dtype)),
        block_offset(for_each_block("block offset", c.job, c.job.blocks.offset_dtype)),
        gain_gradient("gain's gradient", DType::kFloat32, c.job.rows.count, 0x55) {}

  auto all() const {
    return std::array{&out, &mask,  &codes,      &has_code,    &scale_sums,   &zero_point_sums, &min,
                      &max, &scale, &zero_point, &block_scale, &block_offset, &gain_gradient};
  }
};

void run(const Case& c, std::string_view backend, const Results& results) {
  qk::Job job = backend == "cuda" ? c.device_job : c.job;
  job.streams.out = results.out.data<char>();
  if (c.writes_mask) job.streams.mask = results.mask.data<uint32_t>();
  job.streams.codes = results.codes.data<uint8_t>();
  job.streams.has_code = results.has_code.data<uint32_t>();
  job.blocks.scale = results.block_scale.data<char>();
  job.blocks.offset = results.block_offset.data<char>();
  job.rows.gain_gradient = results.gain_gradient.data<float>();
  job.sums[0] = results.scale_sums.data<double>();
  job.sums[1] = results.zero_point_sums.data<double>();
  job.observation.state = {results.min.data<float>(), results.max.data<float>(), results.scale.data<float>(),
                           results.zero_point.data<int32_t>(), static_cast<const float*>(c.state[4])};
#ifdef QK_CUDA_ON_HOST
  if (backend == "cuda") {
    const Buffer workspace(qk::cuda::workspace_bytes(job));
    workspace.fill(0xFE);  // huge, where a NaN would be left out of a range
    return qk::cuda::run(job, workspace.data(), nullptr);
  }
#endif
  qk::cpu::choose_isa(backend);
  qk::cpu::run(job, {[] { return kThreads; }, parallel_for});
}

// A GPU adds LSQ's terms in another order, and is allowed `tolerance`.
bool agree(const Output& actual, const Output& expected, double tolerance, const std::string& context) {
  int64_t count = 0, first = 0;
  for (int64_t i = actual.count() - 1; i >= 0; --i) {
    if (actual.bits(i) == expected.bits(i) || std::abs(actual.at(i) - expected.at(i)) < tolerance) continue;
    ++count;
    first = i;
  }
  if (count > 0) {
    std::printf("%s: %s: %ld of %ld differ; the first is at %ld: %.17g, expected %.17g\n", context.c_str(),
                actual.name, long(count), long(actual.count()), long(first), actual.at(first),
                expected.at(first));
  }
  return count == 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return std::fputs("usage: compare_backends JOBS BACKEND...\n", stderr), 2;
  int passed = 0, failed = 0;
  uint64_t digest = 0;
  for (int seed = 0; seed < std::atoi(argv[1]); ++seed) {
    const Case c(seed);
    const Results expected(c, 1);
    run(c, "scalar", expected);
    for (const Output* output : expected.all()) {
      for (int64_t i = 0; i < output->count(); ++i) {
        digest = (digest ^ digest >> 29 ^ output->bits(i)) * 0x9E3779B97F4A7C15;
      }
    }
    // Two thirds of the jobs take a path that otherwise needs millions or billions of elements.
    qk::cuda::thresholds = {};
    if (seed % 3 > 0) qk::cuda::thresholds.enough_warps = 1 + seed % 4;
    if (seed % 6 >= 4) qk::cuda::thresholds.longest_short_index = 0;
    for (const std::string_view backend : std::span(argv + 2, argv + argc)) {
      const Results actual(c, seed);
      run(c, backend, actual);
      bool same = true;
      for (size_t k = 0; k < actual.all().size(); ++k) {
        const Output& output = *actual.all()[k];
        const bool sums = &output == &actual.scale_sums || &output == &actual.zero_point_sums;
        // Each term is below 64 * 160, and float32 sums keep about a millionth of that.
        const double tolerance =
            backend == "cuda" && sums && output.count() > 0 ? 1e-3 * c.job.size / output.count() : 0;
        same &= agree(output, *expected.all()[k], tolerance, std::string(backend) + ", " + c.description);
      }
      ++(same ? passed : failed);
    }
  }
  std::printf("digest %016llx\n%d passed, %d failed\n", static_cast<unsigned long long>(digest), passed,
              failed);
  return failed > 0;
}
