// Random jobs, with their inputs. A seed gives the same job on every machine.
#pragma once

#include <deque>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "buffer.h"
#include "plan/arguments.h"

class Case {
 public:
  explicit Case(uint64_t seed);

  // The job as the CPU gets it, lacking its outputs.
  qk::Job job;
  // The same, planned as for a GPU, whose parameters the host cannot read.
  qk::Job device_job;
  bool writes_out = true, writes_mask = false, writes_codes = false;
  int64_t sum_counts[2] = {};
  // An observer's min, max, scale and zero point before the job. Each run needs a copy. Then any gain.
  const void* state[5] = {};
  std::string description;

 private:
  using Ints = std::vector<int64_t>;
  enum class Values { kData, kFinite, kScale, kZeroPoint, kAnyInt32, kMultiplier, kShift };

  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  void choose_shape(int64_t large_one_in);
  Ints dense_strides(const Ints& sizes, bool shuffled);
  Ints parameter_sizes(bool one_axis);
  double draw(Values values, qk::DType dtype);
  const qk::View& tensor(const Ints& sizes, const Ints& strides, qk::DType dtype, Values values);
  const qk::View& input(qk::DType dtype, Values values = Values::kData);
  const qk::View& parameter(qk::DType dtype, Values values, const Ints& sizes);
  const qk::View* flag();
  qk::plan::ActivationArguments activation();

  std::string format_name(const std::string& block);

  void plan_twice(const std::function<qk::Job()>& plan);
  void plan_affine(qk::Op op);
  void plan_fold_gradients();
  void plan_observe();
  void plan_requant();
  void plan_ascend(qk::Op op);
  void plan_blocks(qk::Op op);
  void plan_packing(qk::Op op);

  std::mt19937_64 random_;
  Ints sizes_, strides_, blocks_, words_;
  std::string format_;
  double scale_unit_ = 1;
  std::deque<Buffer> buffers_;
  std::deque<Ints> lists_;
  std::deque<qk::View> views_;
  std::vector<const void*> inputs_;
};
