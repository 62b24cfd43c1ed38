// Reading a format's name.

#include <charconv>

#include "plan/arguments.h"

namespace qk::plan {
namespace {

// Removes the text up to the first separator, and gives it.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

// Each says whether the text was a value of the field's type.
bool read(std::string_view text, int64_t& field) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field);
  return error == std::errc() && end == text.data() + text.size();
}
bool read(std::string_view text, Int& field) { return read(text, field.emplace()); }
bool read(std::string_view text, bool& field) { return (field = text == "True") || text == "False"; }
bool read(std::string_view text, std::string_view& field) { return !(field = text).empty(); }

}  // namespace

Format Format::parse(std::string_view name, const Checks& checks) {
  std::string_view rest = name;
  const ElementType* element = find_element_type(take(rest, ','));
  if (element == nullptr) checks.refuse("format is '", name, "', but must start with an element type's name");
  Format format;
  format.quant_min = element->lowest();
  format.quant_max = element->highest();

  while (!rest.empty()) {
    std::string_view value = take(rest, ',');
    const std::string_view key = take(value, '=');
    bool understood = false;
    fields(format,
           [&](std::string_view own, auto& field) { understood |= own == key && read(value, field); });
    if (!understood) checks.refuse("format is '", name, "', but no field ", key, " takes '", value, "'");
  }
  if (format.quant_min < element->lowest() || format.quant_max > element->highest()) {
    checks.refuse("format is '", name, "', but its bounds must lie in the range of ", element->name);
  }
  return format;
}

}  // namespace qk::plan
