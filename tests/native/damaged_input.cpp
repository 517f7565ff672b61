// Feeds the two readers of untrusted bytes with seeded damage, for the sanitizers to watch.
//
//   damaged_input decode ROUNDS FILE...      OTLP messages; prints how many were taken and rejected
//   damaged_input recover ROUNDS FOLDER OUT  a dead process's folder, recovered in the spool OUT
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>

#include "otlp/decoder.h"
#include "otlp/text.h"
#include "recorder/layout.h"
#include "recorder/recovery.h"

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
  } else {
    recover_damaged(std::atoi(argv[2]), argv[3], argv[4]);
  }
}
