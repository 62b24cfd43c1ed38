// Finds an element's parameters, and prepares the formula that suits them.
#pragma once

#include <algorithm>
#include <utility>

#include "core/formula.h"
#include "cuda/divisor.cuh"
#include "cuda/run.h"

namespace qk::cuda {

// All of it travels as a kernel argument.
class Parameters {
 public:
  explicit Parameters(const Job& job) : wide_(job.wide) {
    const Nest& nest = job.nest;
    int outermost = 0;
    while (outermost < nest.depth && nest.loops[outermost].shared() == nest.loops[outermost].extent) {
      ++outermost;
    }
    int64_t reach = job.size;  // no index or offset is greater
    for (int d = nest.depth - 1; d >= outermost; --d) {
      const Loop& loop = nest.loops[d];
      Digit& digit = digits_[depth_++];
      digit.extent = Divisor(loop.extent);
      digit.block = Divisor(*std::ranges::max_element(loop.block));
      digit.has_blocks = digit.block.value() > 1;
      for (int p = 0; p < kMaxParams; ++p) {
        digit.stride[p] = loop.stride[p];
        digit.blocked[p] = loop.block[p] > 1;
      }
      reach =
          std::max(reach + (loop.extent - 1) * *std::ranges::max_element(loop.stride), digit.block.value());
    }
    short_ = reach <= thresholds.longest_short_index;

    for (int p = 0; p < kMaxParams; ++p) {
      const Parameter& param = job.params[p];
      sources_[p] = {param, parameter_cast<int32_t>(param.constant)};
    }
    if (job.op != Op::kCastDeq) return;
    const Parameter& deq = job.params[0];  // its words are in host memory
    words_[0] = static_cast<int64_t>(deq.constant);
    if (deq.data) std::copy_n(static_cast<const int64_t*>(deq.data), DeqScale::kLanes, words_);
  }

  // The host cannot see zero points on the device, so a kernel tries the narrow form first. This calls
  // attempt(formula), which returns false if prepare() did, and is then called again with the wide form.
  template <class Forms, class Attempt>
  __device__ __forceinline__ void choose_form(const Options& options, Attempt attempt) const {
    if constexpr (kIsNarrow<Forms, typename Forms::Narrow>) {
      if (!wide_ && attempt(typename Forms::Narrow(options))) return;
    }
    attempt(typename Forms::Wide(options));
  }

  // Prepares the parameters of the element at `index`. Returns false if they need the wide form instead.
  template <class Forms, class Formula>
  __device__ __forceinline__ bool prepare(const Formula& formula, int64_t index,
                                          ScalarParams<Formula>& prepared) const {
    return [&]<class... Types, size_t... kSlot>(TypeList<Types...>, std::index_sequence<kSlot...>) {
      int64_t offsets[kMaxParams];
      locate<sizeof...(Types)>(index, offsets);
      return [&](Types... values) {
        if constexpr (kIsNarrow<Forms, Formula>) {
          const int32_t zero_point = output_zero_point(values...);
          if (zero_point < -kNarrow || zero_point > kNarrow) return false;
        }
        prepared = formula.prepare(values...);
        return true;
      }(read<Types>(kSlot, offsets[kSlot])...);
    }(SourcesOf<Formula>{}, std::make_index_sequence<SourcesOf<Formula>::kCount>{});
  }

  // Where each of the first kCount parameters has the value for the element at `index`.
  template <int kCount>
  __device__ __forceinline__ void locate(int64_t index, int64_t* offsets) const {
    short_ ? locate_as<kCount>(ShortIndex(index), offsets) : locate_as<kCount>(index, offsets);
  }

 private:
  // A loop of the nest. These are innermost first, and stop at the last along which a parameter varies.
  struct Digit {
    Divisor extent, block;
    int64_t stride[kMaxParams];
    bool has_blocks, blocked[kMaxParams];
  };
  struct Source : Parameter {
    int32_t whole_constant;
  };

  template <class Forms, class Formula>
  static constexpr bool kIsNarrow = !std::is_same_v<Formula, typename Forms::Wide>;

  template <int kCount, class Index>
  __device__ __forceinline__ void locate_as(Index index, int64_t* offsets) const {
    Index sums[kMaxParams] = {};
#pragma unroll 1
    for (int d = 0; d < depth_; ++d) {
      const Digit& digit = digits_[d];
      const Index i = digit.extent.take_digit(index);
      if (digit.has_blocks) {
        const Index block = digit.block.quotient(i);
        for (int p = 0; p < kCount; ++p) sums[p] += (digit.blocked[p] ? block : i) * Index(digit.stride[p]);
      } else {
        for (int p = 0; p < kCount; ++p) sums[p] += i * Index(digit.stride[p]);
      }
    }
    for (int p = 0; p < kCount; ++p) offsets[p] = sums[p];
  }

  template <class T>
  __device__ __forceinline__ T read(int p, int64_t offset) const {
    if constexpr (std::is_same_v<T, int64_t>) return words_[offset];
    const Source& source = sources_[p];
    constexpr bool kWhole = std::is_integral_v<T>;
    if (source.data == nullptr) return kWhole ? T(source.whole_constant) : T(source.constant);
    // The usual dtype first, ahead of the switch over all of them.
    using Usual = std::conditional_t<kWhole, int32_t, float>;
    if (source.dtype == (kWhole ? DType::kInt32 : DType::kFloat32)) {
      return static_cast<const Usual*>(source.data)[offset];
    }
    return read_rare<T>(source.data, source.dtype, offset);
  }

  template <class T>
  static __device__ __noinline__ T read_rare(const void* data, DType dtype, int64_t offset) {
    return read_parameter<T>(data, dtype, offset);
  }

  static __device__ int32_t output_zero_point(float, int32_t zero_point) { return zero_point; }
  static __device__ int32_t output_zero_point(double, double, int32_t, int32_t zero_point, int32_t) {
    return zero_point;
  }

  bool wide_, short_;
  int depth_ = 0;
  Digit digits_[Nest::kMaxDepth] = {};
  Source sources_[kMaxParams];
  int64_t words_[DeqScale::kLanes] = {};
};

}  // namespace qk::cuda
