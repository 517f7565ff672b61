#include "sources/cuda/library.h"

#include <link.h>

namespace gputrail::cuda {

std::string loaded_path(std::string_view prefix) {
  struct Search {
    std::string_view prefix, found;
  } search{prefix, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        auto& [prefix, found] = *static_cast<Search*>(data);
        const std::string_view path = library->dlpi_name != nullptr ? library->dlpi_name : "";
        if (path.substr(path.rfind('/') + 1, prefix.size()) == prefix) found = path;
        return found.empty() ? 0 : 1;
      },
      &search);
  return std::string(search.found);
}

}  // namespace gputrail::cuda
