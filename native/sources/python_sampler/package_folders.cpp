#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "sources/python_sampler/package_folders.h"

#include <algorithm>

#include "otlp/attributes.h"
#include "recorder/system/files.h"

namespace gputrail::profilers {
namespace {

constexpr size_t kMaxBytes = 800, kBytesPerFolder = 8;  // so that it fits beside any stack

bool has_suffix(std::string_view text, std::string_view suffix) {
  return text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
}

bool has_installed_package(const std::string& folder) {
  const std::vector<std::string> names = list_folder(folder);
  return std::any_of(names.begin(), names.end(),
                     [](const std::string& name) { return has_suffix(name, ".dist-info"); });
}

}  // namespace

std::vector<std::string> import_folders() {
  std::vector<std::string> folders;
  PyObject* const path = PySys_GetObject("path");
  if (path == nullptr || !PyList_Check(path)) return folders;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(path); ++i) {
    const char* const folder = PyUnicode_AsUTF8(PyList_GET_ITEM(path, i));
    if (folder == nullptr) {
      PyErr_Clear();
    } else if (folder[0] == '/') {
      folders.emplace_back(folder);
    }
  }
  return folders;
}

std::vector<std::string> package_folders(const std::vector<std::string>& folders) {
  std::vector<std::string> found;
  size_t bytes = 0;
  for (std::string folder : folders) {
    if (folder.back() != '/') folder += '/';
    if (has_suffix(folder, "/site-packages/") || has_suffix(folder, "/dist-packages/") ||
        bytes + folder.size() + kBytesPerFolder > kMaxBytes || !has_installed_package(folder)) {
      continue;
    }
    bytes += folder.size() + kBytesPerFolder;
    found.push_back(std::move(folder));
  }
  return found;
}

std::string package_folders_attribute(const std::vector<std::string>& folders) {
  const std::vector<std::string> found = package_folders(folders);
  if (found.empty()) return "";
  otlp::Writer out;
  otlp::put_key_value(out, otlp::span::kAttribute, "package_folders", [&] {
    otlp::put_array(out, found.begin(), found.end(), [&](const std::string& folder) {
      out.bytes(otlp::any_value::kString, folder);
    });
  });
  return std::string(out.view());
}

}  // namespace gputrail::profilers
