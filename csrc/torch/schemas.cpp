// The ops' schemas, written out from the lists of their arguments.

#include <torch/csrc/stable/library.h>

#include <sstream>

#include "plan/arguments.h"

namespace qk {
namespace {

std::string type_of(const View&) { return "Tensor"; }
std::string type_of(const View*) { return "Tensor?"; }
std::string type_of(Sizes) { return "SymInt[]"; }
std::string type_of(plan::Words) { return "int[]"; }
std::string type_of(int64_t) { return "int"; }
std::string type_of(double) { return "float"; }
std::string type_of(bool) { return "bool"; }
std::string type_of(std::string_view) { return "str"; }
std::string type_of(DType) { return "ScalarType"; }
template <class T>
std::string type_of(const std::optional<T>&) {
  return type_of(T{}) + "?";
}

template <class T>
void write_default(std::ostream& out, const T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    out << (value ? "True" : "False");
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    out << '"' << value << '"';
  } else if constexpr (std::is_arithmetic_v<T>) {
    out << Exactly{static_cast<double>(value)};
  } else {
    out << "None";
  }
}

template <class Arguments>
std::string argument_list(const Arguments& defaults) {
  const plan::Signature signature = Arguments::kSignature;
  std::ostringstream list;
  list.imbue(std::locale::classic());
  int index = 0;
  char alias = 'a';
  Arguments::fields(defaults, [&]<class T>(std::string_view name, const T& value) {
    list << (index == 0 ? "" : index == signature.positional ? ", *, " : ", ") << type_of(value);
    if (std::is_same_v<T, plan::Mutable>) list << '(' << alias++ << "!)";
    list << ' ' << name;
    if (index++ >= signature.required) write_default(list << '=', value);
  });
  return list.str();
}

std::string result_list(int count) {
  if (count == 1) return "Tensor";
  std::string list;
  for (int i = 0; i < count; ++i) list += i == 0 ? "Tensor" : ", Tensor";
  return "(" + list + ")";
}

}  // namespace

STABLE_TORCH_LIBRARY(qk, library) {
  plan::for_each_op([&](const auto& defaults) {
    const std::string name(defaults.kSignature.name), arguments = argument_list(defaults);
    library.def((name + "(" + arguments + ") -> " + result_list(defaults.kSignature.results)).c_str());
    if (defaults.kSignature.has_out) {
      library.def(("_" + name + "_out(Tensor(a!) out, " + arguments + ") -> ()").c_str());
    }
  });
}

}  // namespace qk
