// Read-only views of Arrow's columns. columns.h builds such columns.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

namespace gputrail::arrow {

// A column with no values is NULL throughout. Whoever fills it in has checked the buffers' sizes.
struct Column {
  std::string_view validity, values, text;

  bool has(size_t row) const {
    return !values.empty() && (validity.empty() || (validity[row / 8] >> row % 8 & 1));
  }
  template <class T>
  T at(size_t row) const {
    T value;
    std::memcpy(&value, values.data() + row * sizeof value, sizeof value);
    return value;
  }
};

template <class T>
struct Fixed : Column {
  static constexpr size_t bytes_for(size_t rows) { return rows * sizeof(T); }
  std::optional<T> operator[](size_t row) const {
    return has(row) ? std::optional(at<T>(row)) : std::nullopt;
  }
};

struct Texts : Column {
  static constexpr size_t bytes_for(size_t rows) { return (rows + 1) * sizeof(uint32_t); }
  std::string_view operator[](size_t row) const {  // empty for NULL
    if (!has(row)) return {};
    return text.substr(at<uint32_t>(row), at<uint32_t>(row + 1) - at<uint32_t>(row));
  }
};

// A dictionary column whose dictionary, in `text`, holds int32 codes.
struct Codes : Column {
  static constexpr size_t bytes_for(size_t rows) { return rows * sizeof(int32_t); }
  int32_t operator[](size_t row) const {  // -1 for NULL
    int32_t code = -1;
    if (has(row) && at<uint32_t>(row) < text.size() / sizeof code) {
      std::memcpy(&code, text.data() + at<uint32_t>(row) * sizeof code, sizeof code);
    }
    return code;
  }
};

}  // namespace gputrail::arrow
