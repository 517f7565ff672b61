// Reads a colour without running Python code, in which a signal handler could raise.
#pragma once

#include "python/module.h"

#include <array>
#include <cstdint>
#include <optional>

namespace gputrail::python {

using Rgba = std::array<uint8_t, 4>;

// Takes a name such as "red", "#rrggbb", "#rrggbbaa", 0xRRGGBB, or 3 or 4 channels.
std::optional<Rgba> to_color(PyObject* value);

}  // namespace gputrail::python
