#include "sources/python_sampler/python_code.h"

#include <algorithm>
#include <cstring>

#include "otlp/text.h"

namespace gputrail::profilers {
namespace {

constexpr Py_ssize_t kMaxCharacters = 300, kMaxLineTableBytes = 1 << 20;

// A text that is too long keeps its end, which says more than the beginning of a path or a name.
std::optional<std::string> read_text(OwnMemory& memory, const PyObject* address) {
  PyASCIIObject head;
  if (!memory.read(address, &head, sizeof head)) return std::nullopt;
  if (head.ob_base.ob_type != &PyUnicode_Type || !head.state.compact) return "(unknown)";
  const size_t width = head.state.kind;
  if (head.length < 0 || (width != 1 && width != 2 && width != 4)) return std::nullopt;

  const size_t count = std::min(head.length, kMaxCharacters), skipped = head.length - count;
  const size_t start = head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  char raw[kMaxCharacters * 4];
  if (!memory.read(reinterpret_cast<const char*>(address) + start + skipped * width, raw,
                   count * width)) {
    return std::nullopt;
  }
  std::string text = skipped != 0 ? "..." : "";
  for (size_t i = 0; i < count; ++i) {
    uint32_t character = 0;
    std::memcpy(&character, raw + i * width, width);
    otlp::append_utf8(text, character);
  }
  return text;
}

std::string read_line_table(OwnMemory& memory, const PyObject* address) {
  PyVarObject head;
  if (!memory.read(address, &head, sizeof head) || head.ob_base.ob_type != &PyBytes_Type) return {};
  std::string table(std::clamp<Py_ssize_t>(head.ob_size, 0, kMaxLineTableBytes), '\0');
  const char* const start =
      reinterpret_cast<const char*>(address) + offsetof(PyBytesObject, ob_sval);
  return memory.read(start, table.data(), table.size()) ? table : "";
}

// Each byte has six bits of the number, the lowest first. The number's lowest bit is its sign.
int64_t signed_number(std::string_view bytes) {
  uint64_t number = 0;
  for (size_t i = 0; i < std::min<size_t>(bytes.size(), 6); ++i) {
    number |= static_cast<uint64_t>(bytes[i] & 63) << 6 * i;
    if ((bytes[i] & 64) == 0) break;
  }
  const auto size = static_cast<int64_t>(number >> 1);
  return number & 1 ? -size : size;
}

}  // namespace

// An entry's first byte has the top bit, four for its form and three for its instructions less one.
int Code::line_of(ptrdiff_t instruction) const {
  const std::string_view table = line_table;
  int64_t line = first_line;
  for (size_t at = 0; at < table.size(); ++at) {
    if ((table[at] & 128) == 0) continue;
    const int form = table[at] >> 3 & 15;
    if (form == PY_CODE_LOCATION_INFO_LONG || form == PY_CODE_LOCATION_INFO_NO_COLUMNS) {
      line += signed_number(table.substr(at + 1));
    } else if (form >= PY_CODE_LOCATION_INFO_ONE_LINE0 && form <= PY_CODE_LOCATION_INFO_ONE_LINE2) {
      line += form - PY_CODE_LOCATION_INFO_ONE_LINE0;
    }
    instruction -= (table[at] & 7) + 1;
    if (instruction >= 0) continue;
    return form != PY_CODE_LOCATION_INFO_NONE && line > 0 && line < INT_MAX ? line : 0;
  }
  return 0;
}

std::shared_ptr<const Code> CodeCache::find(OwnMemory& memory, const void* address,
                                            const PyCodeObject& copy) {
  if (copy.ob_base.ob_base.ob_type != &PyCode_Type) return nullptr;
  if (const auto found = entries_.find(address); found != entries_.end()) {
    const Entry& known = found->second;
    if (known.function == copy.co_qualname && known.file == copy.co_filename &&
        known.line_table == copy.co_linetable && known.code->first_line == copy.co_firstlineno) {
      return known.code;
    }
  }
  auto function = read_text(memory, copy.co_qualname), file = read_text(memory, copy.co_filename);
  if (!function || !file) return nullptr;
  const auto code = std::make_shared<const Code>(Code{std::move(*function), std::move(*file),
                                                      read_line_table(memory, copy.co_linetable),
                                                      copy.co_firstlineno});
  entries_[address] = {copy.co_qualname, copy.co_filename, copy.co_linetable, code};
  return code;
}

}  // namespace gputrail::profilers
