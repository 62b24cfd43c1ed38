// Reading a format's name.

#include "plan/format.h"

#include <charconv>

#include "plan/arguments.h"

namespace qk::plan {

std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

bool read(std::string_view text, int64_t& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

namespace {

using plan::read;

// Each says whether the text was a value of the field's type.
bool read(std::string_view text, Int& field) { return read(text, field.emplace()); }
bool read(std::string_view text, bool& field) { return (field = text == "True") || text == "False"; }
bool read(std::string_view text, std::string_view& field) { return !(field = text).empty(); }

// `rest` is what follows the first word of the name.
template <class AnyFormat>
void read_fields(AnyFormat& format, std::string_view rest, std::string_view name, const Checks& checks) {
  while (!rest.empty()) {
    std::string_view value = take(rest, ',');
    const std::string_view key = take(value, '=');
    bool understood = false;
    AnyFormat::fields(
        format, [&](std::string_view own, auto& field) { understood |= own == key && read(value, field); });
    if (!understood) checks.refuse("format is '", name, "', but no field ", key, " takes '", value, "'");
  }
}

}  // namespace

Format Format::parse(std::string_view name, const Checks& checks) {
  std::string_view rest = name;
  const std::string_view first = take(rest, ',');
  const bool is_element = find_float_type(first) || find_element_type(first);
  Format format = is_element ? Format{first} : parse(checks.parse("format", first, kFormats), checks);
  read_fields(format, rest, name, checks);
  return format;
}

AffineFormat AffineFormat::parse(std::string_view name, const Checks& checks) {
  std::string_view rest = name;
  const ElementType* element = find_element_type(take(rest, ','));
  if (element == nullptr) checks.refuse("format is '", name, "', but must start with an element type's name");
  AffineFormat format;
  format.quant_min = element->lowest();
  format.quant_max = element->highest();
  read_fields(format, rest, name, checks);
  if (format.quant_min < element->lowest() || format.quant_max > element->highest()) {
    checks.refuse("format is '", name, "', but its bounds must lie in the range of ", element->name);
  }
  return format;
}

}  // namespace qk::plan
