// Feeds the readers of untrusted bytes with seeded damage, for the sanitizers to watch.
//
//   decode ROUNDS FILE...      OTLP messages; prints how many were taken and rejected
//   import ROUNDS FILE         Chrome's JSON, exported again; prints spans and refusals
//   recover ROUNDS FOLDER OUT  a dead process's folder, recovered in the spool OUT
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <string>

#include "json/json_value.h"
#include "offline/export/chrome_export.h"
#include "offline/export/otlp_export.h"
#include "offline/import/chrome_file.h"
#include "offline/import/trace_writer.h"
#include "otlp/decoder.h"
#include "otlp/text.h"
#include "recorder/drain/recovery.h"
#include "recorder/ring/layout.h"

namespace {

using namespace gputrail;

std::mt19937_64 chance(1);

std::string contents(const std::string& path) {
  const File file(path, O_RDONLY);
  return file.read(0, file.size());
}

void damage(std::string& bytes, size_t from, size_t size) {
  constexpr char kEdges[] = {0, 1, 0x7f, static_cast<char>(0x80), static_cast<char>(0xff)};
  for (int hits = 1 + chance() % 4; hits > 0; --hits) {
    const char value = chance() % 2 ? kEdges[chance() % 5] : static_cast<char>(chance());
    const size_t at = from + chance() % size;
    std::fill_n(&bytes[at], std::min<size_t>(chance() % 8 ? 1 : 8, bytes.size() - at), value);
  }
}

void check(const otlp::ColumnBuffers& column, size_t rows) {
  if (column.untouched()) return;
  [[maybe_unused]] const volatile size_t read =
      std::string(column.validity(rows)).size() + std::string(column.values(rows)).size();
}

void check(const otlp::TextColumn& column, size_t rows) {
  if (!otlp::is_utf8(column.dictionary.bytes())) std::abort();
  for (size_t row = 0; row < rows && !column.untouched(); ++row) {
    uint32_t code;
    std::memcpy(&code, column.values(rows).data() + row * sizeof code, sizeof code);
    if (column.validity(rows)[row / 8] >> row % 8 & 1 && code >= column.dictionary.size())
      std::abort();
  }
}

// Gives whether it was taken. The copy has no slack after it in which an overrun could hide.
bool decode(otlp::Decoder& decoder, std::string_view message) {
  const std::vector<char> exact(message.begin(), message.end());
  return !decoder.decode({exact.data(), exact.size()});
}

void decode_damaged(int rounds, char** paths, int count) {
  size_t taken = 0, rejected = 0;
  for (int i = 0; i < count; ++i) {
    const std::string whole = contents(paths[i]);
    otlp::Decoder decoder;
    if (!decode(decoder, whole)) std::abort();
    for (int round = 0; round < rounds; ++round) {
      std::string message = whole;
      damage(message, 0, message.size());
      if (round % 8 == 0) message.resize(chance() % message.size());
      ++(decode(decoder, message) ? taken : rejected);
    }
    decoder.finish().for_each([&](auto, auto& column) { check(column, decoder.rows()); });
  }
  std::printf("%zu %zu\n", taken, rejected);
}

arrow::Column view_of(const otlp::ColumnBuffers& column, size_t rows) {
  if (column.untouched()) return {};
  return {column.validity(rows), column.values(rows), {}};
}

// Decoded spans as the store gives them to an export: by their start, and the longer first.
class StoredRows {
 public:
  explicit StoredRows(otlp::Decoder& decoder) : order_(decoder.rows()) {
    otlp::SpanColumns& decoded = decoder.finish();
    rows.size = order_.size();
    const exports::Fixed<int64_t> start{view_of(decoded.start_ns, rows.size)},
        duration{view_of(decoded.duration_ns, rows.size)};
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(), [&](size_t a, size_t b) {
      return std::pair(start[a], duration[b]) < std::pair(start[b], duration[a]);
    });
    decoded.for_each([&](std::string_view name, const auto& from) {
      rows.for_each([&](std::string_view wanted, arrow::Column& to) {
        if (name == wanted && !from.untouched()) to = copy(from);
      });
    });
    rows.process_number.values = hold(std::string(8 * rows.size, 0));
  }

  exports::Rows rows;

 private:
  template <class T>
  static void append(std::string& bytes, T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  template <class T>
  arrow::Column copy(const otlp::Column<T>& column) {
    const exports::Fixed<T> from{view_of(column, rows.size)};
    std::string values;
    for (const size_t row : order_)
      append<std::conditional_t<sizeof(T) == 8, T, int64_t>>(values, from[row].value_or(0));
    return {validity(from), hold(values), {}};
  }

  arrow::Column copy(const otlp::TextColumn& column) {
    const exports::Fixed<int32_t> codes{view_of(column, rows.size)};
    const exports::Texts words{{{}, column.dictionary.offsets(), column.dictionary.bytes()}};
    std::string offsets(4, 0), text;
    for (const size_t row : order_) {
      if (codes.has(row)) text += words[*codes[row]];
      append<uint32_t>(offsets, text.size());
    }
    return {validity(codes), hold(offsets), hold(text)};
  }

  std::string_view validity(const arrow::Column& from) {
    std::string bits((rows.size + 7) / 8, 0);
    for (size_t at = 0; at < rows.size; ++at) bits[at / 8] |= from.has(order_[at]) << at % 8;
    return hold(bits);
  }

  // With no slack after it.
  std::string_view hold(const std::string& bytes) {
    return {held_.emplace_back(bytes.begin(), bytes.end()).data(), bytes.size()};
  }

  std::vector<size_t> order_;
  std::deque<std::vector<char>> held_;
};

void export_again(otlp::Decoder& decoder) {
  const StoredRows stored(decoder);
  if (!otlp::is_utf8(exports::ChromeExport(0, 1).write(stored.rows))) std::abort();
  otlp::Decoder again;
  for (const bool as_json : {false, true}) {
    exports::write_otlp(stored.rows, as_json, [&](std::string_view request) {
      if (!(as_json ? otlp::is_utf8(request) : decode(again, request))) std::abort();
    });
  }
}

// Whatever the file held, what is made of it must be valid OTLP.
size_t import(std::string_view text, bool may_export) {
  const std::unique_ptr<FILE, int (*)(FILE*)> scratch(std::tmpfile(), std::fclose);
  traces::Trace trace(fileno(scratch.get()));
  const auto read = [&](char* buffer, size_t size) {
    const size_t taken = text.copy(buffer, std::min<size_t>(size, 1 + chance() % 3000));
    text.remove_prefix(taken);
    return taken;
  };
  const traces::ChromeFile file = traces::read_chrome(read, trace);
  const size_t processes = std::max(file.processes.size(), file.labels.size());
  traces::TraceWriter::prepare(trace);
  otlp::Decoder decoder;
  for (size_t process = 0; process < processes; ++process) {
    traces::TraceWriter writer(trace, process, {"", 1, 1, {}});
    for (std::string_view message; !(message = writer.next()).empty();) {
      if (!decode(decoder, message)) std::abort();
    }
  }
  if (may_export && !file.labels.empty()) export_again(decoder);
  return decoder.rows();
}

void import_damaged(int rounds, const std::string& path) {
  constexpr std::string_view kPieces[] = {"\"", "\\", "\\u", "{", "}", "[",  "]",           ",",
                                          ":",  "-",  "e99", ".", "0", "\n", "999999999999"};
  const std::string whole = contents(path);
  size_t spans = 0, refused = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string text = whole;
    if (round % 4 == 0) damage(text, 0, text.size());
    for (int hits = chance() % 12; hits > 0; --hits)
      text.replace(chance() % text.size(), chance() % 3, kPieces[chance() % std::size(kPieces)]);
    if (round % 8 == 1) text.resize(chance() % text.size());
    try {
      spans += import(text, round % 7 == 0);  // exporting each would take too long
    } catch (const traces::Refused&) {
      ++refused;
    }
  }
  std::printf("%zu %zu\n", spans, refused);
}

void recover_damaged(int rounds, const std::string& folder, const std::string& spool) {
  const std::string whole = contents(folder + "/rings");
  const std::string target = spool + folder.substr(folder.rfind('/'));
  const size_t blocks = Layout::block_offset(kMinBlocks, 0);
  const size_t checkpoints = Layout::block_offset(kMinBlocks, kMinBlocks);
  const std::pair<size_t, size_t> parts[] = {
      {0, 192}, {kHeaderBytes, 100}, {blocks, 2000}, {checkpoints, 2500}, {checkpoints, 2500}};
  size_t spans = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string rings = whole;
    const auto [from, size] = parts[round % std::size(parts)];
    damage(rings, from, size);
    make_folders(target);
    write_file(target + "/lock", contents(folder + "/lock"));
    write_file(target + "/rings", rings);
    SpoolUsage usage(1 << 30);
    recover_dead_processes(spool, usage);

    otlp::Decoder decoder;
    for (const std::string& name : list_folder(target)) {
      if (name.find(".otlp") != name.npos) decode(decoder, contents(target + '/' + name));
      unlink((target + '/' + name).c_str());
    }
    spans += decoder.rows();
  }
  std::printf("%zu\n", spans);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  if (std::string(argv[1]) == "decode") {
    decode_damaged(std::atoi(argv[2]), argv + 3, argc - 3);
  } else if (std::string(argv[1]) == "import") {
    import_damaged(std::atoi(argv[2]), argv[3]);
  } else {
    recover_damaged(std::atoi(argv[2]), argv[3], argv[4]);
  }
}
