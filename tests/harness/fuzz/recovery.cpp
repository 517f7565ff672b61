// The fuzz target for recovery. ring_input.h describes an input.
#include "recorder/drain/recovery.h"

#include <fcntl.h>
#include <unistd.h>

#include "checks.h"
#include "otlp/attributes.h"
#include "recorder/ring/layout.h"
#include "ring_input.h"

namespace {

using namespace gputrail;
using fuzz::kProcess;
using fuzz::next_part;

void write_rings(const std::string& path, std::string_view input) {
  const File file(path, O_WRONLY | O_CREAT | O_EXCL);
  const size_t mapped_bytes = Layout::block_offset(kMinBlocks, kMinBlocks);
  REQUIRE(ftruncate(file.descriptor(), mapped_bytes) == 0);

  std::string header(next_part(input, kHeaderBytes));
  header.resize(kHeaderBytes);
  file.write(kHeaderBytes, next_part(input, kNameBytes));
  const std::string_view checkpoint = next_part(input);
  file.write(mapped_bytes, checkpoint);
  for (uint32_t index = 0; index < kMinBlocks && !input.empty(); ++index) {
    file.write(Layout::block_offset(kMinBlocks, index), next_part(input, kBlockBytes));
  }

  uint32_t size;
  char* const field = &header[offsetof(Header, checkpoint)];
  std::memcpy(&size, field, sizeof size);
  if (size == 0) size = checkpoint.size();
  std::memcpy(field, &size, sizeof size);
  file.write(0, header);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const char* const spool = std::getenv("FUZZ_SPOOL");
  REQUIRE(spool != nullptr);
  const std::string folder = std::string(spool) + '/' + kProcess + '/';
  for (const std::string& name : list_folder(folder)) unlink((folder + name).c_str());
  make_folders(folder);
  otlp::Writer resource;
  otlp::put_string(resource, otlp::resource::kAttribute, otlp::key::kProcess, kProcess);
  write_file(folder + "lock", resource.view());
  write_rings(folder + "rings", {reinterpret_cast<const char*>(data), size});

  SpoolUsage usage(1 << 30);
  if (!recover_dead_processes(spool, usage).empty()) {
    // Only another format may be left for later. Any other failure would recur for ever.
    const std::string header = File(folder + "rings", O_RDONLY).read(offsetof(Header, format), 4);
    const auto format = otlp::Reader(header).plain<uint32_t>();
    REQUIRE(format < kOldestRingFormat || format > kRingFormat);
    return 0;
  }

  otlp::Decoder decoder;
  for (const std::string& name : list_folder(folder)) {
    REQUIRE(name.size() == 17 && name.substr(12) == ".otlp");  // which sort in their order
    const File batch(folder + name, O_RDONLY);
    REQUIRE(batch.size() <= otlp::kMaxMessageBytes);
    REQUIRE(!decoder.decode(batch.read(0, batch.size())));
  }
  fuzz::check_decoded(decoder);
  return 0;
}
