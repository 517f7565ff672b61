// Finds the folders that packages were installed in, as by `pip install --target`, and whose names
// do not say so. A stack's `location` skips their code as it skips that of site-packages.
#pragma once

#include <string>
#include <vector>

namespace gputrail::profilers {

// Returns the absolute paths in sys.path. It needs the GIL.
std::vector<std::string> import_folders();

// Lists each of these folders, and returns those that have installed packages.
std::vector<std::string> package_folders(const std::vector<std::string>& folders);

// Returns those as the attribute `package_folders`, or "" if there is none.
std::string package_folders_attribute(const std::vector<std::string>& folders);

}  // namespace gputrail::profilers
