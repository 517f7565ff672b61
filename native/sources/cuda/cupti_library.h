// Finds and loads CUPTI.
#pragma once

#include <cupti_activity.h>
#include <cupti_version.h>

#include <optional>
#include <string>
#include <vector>

namespace gputrail::cuda {

struct Cupti {
  // Takes the one that the program has loaded, if any: a second would fight it for the driver.
  // Otherwise it prefers the one that the program would load later. `packages` are the folders that
  // hold Python's. Returns why there is none that can be used.
  std::optional<std::string> load(const std::vector<std::string>& packages);

  // Describes the failure of a call for a person to read.
  std::string explain(const char* call, CUptiResult result) const;

  std::string path;
  uint32_t version = 0;

  decltype(&cuptiGetVersion) get_version;
  decltype(&cuptiGetResultString) result_string;
  decltype(&cuptiGetTimestamp) timestamp;
  decltype(&cuptiSubscribe) subscribe;
  decltype(&cuptiUnsubscribe) unsubscribe;
  decltype(&cuptiGetCallbackName) callback_name;
  decltype(&cuptiEnableCallback) enable_callback;
  decltype(&cuptiActivitySetAttribute) set_attribute;
  decltype(&cuptiActivityRegisterCallbacks) register_buffers;
  decltype(&cuptiActivityEnable) enable;
  decltype(&cuptiActivityDisable) disable;
  decltype(&cuptiActivityFlushAll) flush;
  decltype(&cuptiActivityGetNextRecord) next_record;
  decltype(&cuptiActivityGetNumDroppedRecords) dropped;
};

}  // namespace gputrail::cuda
