// Which formula serves a job.
#pragma once

#include "core/ascend.h"
#include "core/blocks.h"
#include "core/job.h"
#include "core/quant.h"
#include "core/requant.h"
#include "core/training.h"

namespace qk {

// Two forms of a formula, which agree wherever the first is exact.
template <class NarrowForm, class WideForm = NarrowForm>
struct Forms {
  using Narrow = NarrowForm;
  using Wide = WideForm;
};

template <class Scaling, class WideScaling = Scaling>
using RequantForms = Forms<Requant<Scaling, false>, Requant<WideScaling, true>>;

template <class Visitor>
void visit_forms(const Job& job, Visitor&& visit) {
  const bool float64 = job.streams.in_dtype == DType::kFloat64 || job.streams.out_dtype == DType::kFloat64;
  switch (job.op) {
    case Op::kQuant:
      if (job.options.is_float) return visit(Forms<Quant<Floats, true>>{});
      if (float64) return visit(Forms<Quant<Integers<double>, true>>{});
      return visit(Forms<Quant<Integers<float>, false>, Quant<Integers<float>, true>>{});
    case Op::kDequant:
      if (job.options.is_float) return visit(Forms<Dequant<Floats, int32_t>>{});
      if (float64) return visit(Forms<Dequant<Integers<double>, double>>{});
      return visit(Forms<Dequant<Integers<float>, int32_t>, Dequant<Integers<float>, double>>{});
    case Op::kObserve:
    case Op::kFakeQuant:
      if (job.options.is_float) return visit(Forms<FakeQuant<Floats>>{});
      if (job.streams.codes) return visit(Forms<FakeQuantWithCodes<Integers<float>>>{});
      if (job.options.folds) return visit(Forms<FoldedFakeQuant<Integers<float>>>{});
      return float64 ? visit(Forms<FakeQuant<Integers<double>>>{})
                     : visit(Forms<FakeQuant<Integers<float>>>{});
    case Op::kDecode:
      return visit(Forms<Decode<Integers<float>>>{});
    case Op::kStraightThrough:
      return float64 ? visit(Forms<StraightThrough<double>>{}) : visit(Forms<StraightThrough<int32_t>>{});
    case Op::kLsq:
      return float64 ? visit(Forms<Lsq<Integers<double>>>{}) : visit(Forms<Lsq<Integers<float>>>{});
    case Op::kCastDeq:
      return visit(Forms<CastDeq>{});
    case Op::kCastHalf:
      return visit(Forms<CastHalf>{});
    case Op::kAddDeqRelu:
      return visit(Forms<AddDeqRelu>{});
    case Op::kBlockFakeQuant:
      return visit(Forms<BlockFakeQuant>{});
    case Op::kBlockQuant:
      return visit(Forms<BlockQuant>{});
    case Op::kBlockDequant:
      return visit(Forms<BlockDequant>{});
    case Op::kFoldGradients:
    case Op::kTensorScale:
    case Op::kPack:
    case Op::kUnpack:
      return;  // these are not element by element
    case Op::kRequant:
      break;
  }
  switch (job.options.arithmetic) {
    case Arithmetic::kFloat32:
      return visit(RequantForms<FloatRatio<float>>{});
    case Arithmetic::kFloat64:
      return visit(RequantForms<FloatRatio<double>>{});
    case Arithmetic::kFixed:
    case Arithmetic::kFixedDouble:
      return visit(RequantForms<FixedPoint32, FixedPoint64>{});
    case Arithmetic::kQdq:
    case Arithmetic::kMlir:
      return visit(RequantForms<TwoScales>{});
    case Arithmetic::kAscend:
      return visit(RequantForms<AscendRatio>{});
  }
}

template <class Formula>
using ScalarParams = typename Formula::template Params<Scalar>;

template <class... Types>
struct TypeList {
  static constexpr int kCount = sizeof...(Types);
};

template <class Result, class Class, class... Types>
TypeList<Types...> argument_types(Result (Class::*)(Types...) const);

// prepare()'s own signature says which parameters a formula reads, and as what types.
template <class Formula>
using SourcesOf = decltype(argument_types(&Formula::prepare));

template <template <class> class Template, class Formula>
inline constexpr bool kIs = false;
template <template <class> class Template, class Argument>
inline constexpr bool kIs<Template, Template<Argument>> = true;

// Formulas that take more than x, give more than one value, or can be switched off.
template <class Formula>
concept Adding = std::is_same_v<Formula, AddDeqRelu>;
template <class Formula>
concept Masking = kIs<StraightThrough, Formula> || kIs<Decode, Formula>;
template <class Formula>
concept Summing = kIs<Lsq, Formula>;
template <class Formula>
concept Encoding = kIs<FakeQuantWithCodes, Formula>;
template <class Formula>
concept Folding = kIs<FoldedFakeQuant, Formula>;
template <class Formula>
concept Gated = kIs<FakeQuant, Formula> || Encoding<Formula> || Folding<Formula> ||
                std::is_same_v<Formula, BlockFakeQuant>;

template <class Result>
concept HasFlag = requires(Result result) { result.inside; };

}  // namespace qk
