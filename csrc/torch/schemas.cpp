// The ops' schemas. Those without a leading underscore are public: users store programs that name them.

#include <torch/csrc/stable/library.h>

#include <string>

STABLE_TORCH_LIBRARY(qk, library) {
  const auto define = [&](const std::string& name, const std::string& arguments,
                          const std::string& result = "Tensor") {
    library.def((name + "(" + arguments + ") -> " + result).c_str());
  };
  const auto define_with_out = [&](const std::string& name, const std::string& arguments) {
    define(name, arguments);
    define("_" + name + "_out", "Tensor(a!) out, " + arguments, "()");
  };

  const std::string range = "ScalarType? dtype=None, int? quant_min=None, int? quant_max=None";
  const std::string integer_output = range + ", bool clamp=True, str? overflow=None";
  const std::string requant_options =
      "*, int? axis=None, Tensor? bias=None, str rounding=\"half_even\", str arithmetic=\"float32\", " +
      integer_output;
  define_with_out("requant",
                  "Tensor x, Tensor input_scale, Tensor? input_zero_point, Tensor output_scale, "
                  "Tensor? output_zero_point, " +
                      requant_options);
  define("requant.scalar",
         "Tensor x, float input_scale, int? input_zero_point, float output_scale, int? output_zero_point, " +
             requant_options);
  define_with_out("requant_fixed",
                  "Tensor x, Tensor multiplier, Tensor shift, Tensor? input_zero_point=None, "
                  "Tensor? output_zero_point=None, *, int? axis=None, Tensor? bias=None, str? rounding=None, "
                  "bool double_round=False, " +
                      integer_output);

  const std::string affine = "Tensor x, Tensor scale, Tensor? zero_point=None, ";
  const std::string granularity = "*, int? axis=None, SymInt[]? block_size=None, ";
  const std::string division = "str rounding=\"half_even\", bool divide=False";
  define_with_out("quant", affine + granularity + range + ", " + division);
  define_with_out("dequant", affine + granularity + "ScalarType? dtype=None");

  const std::string fake_quant = affine + "int quant_min=-128, int quant_max=127, " + granularity + division;
  define("fake_quant", fake_quant);
  const std::string gate = ", Tensor? enabled=None, bool relu=False";
  define("gated_fake_quant", fake_quant + gate);
  define("_fake_quant_with_mask", fake_quant + gate, "(Tensor, Tensor)");
  define("_straight_through", "Tensor grad, Tensor mask, SymInt[] strides");
  define("_lsq", "Tensor grad, " + fake_quant + gate, "(Tensor, Tensor, Tensor)");

  const std::string state =
      "Tensor x, Tensor(a!) min_val, Tensor(b!) max_val, Tensor(c!) scale, Tensor(d!) zero_point, "
      "int quant_min=-128, int quant_max=127, ";
  const std::string observer =
      "int? axis=None, SymInt[]? block_size=None, str update=\"extremes\", float averaging_constant=0.01, "
      "int? symmetric_zero_point=None, Tensor? eps=None, float? range_min=None, float? range_max=None" +
      gate;
  define("observe", state + "*, " + observer, "()");
  define("_observe_fake_quant",
         state + observer + ", Tensor? fake_quant_enabled=None, bool divide=False, bool with_mask=False",
         "(Tensor, Tensor)");

  define_with_out("cast_deq", "Tensor x, int[] deq, *, bool? half_block=None");
  define("cast_half", "Tensor x, float scale");
  define("add_deq_relu", "Tensor a, Tensor b, float scale");
}
