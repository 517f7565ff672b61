#include "recorder/steps/waits.h"

#include <algorithm>
#include <iterator>

namespace gputrail {
namespace {

// These are compared with whole words, whatever their case and whatever parts them.
constexpr std::string_view kCollectives[] = {
    "allreduce", "allgather", "allgatherv", "reducescatter", "alltoall", "alltoallv", "barrier"};
constexpr std::string_view kTransfers[] = {"send", "recv", "sendrecv"};
constexpr std::string_view kDirections[] = {"forward", "backward", "fwd", "bwd",
                                            "next",    "prev",     "mpi"};

constexpr size_t kMaxLength = 64, kMaxWordsOfCollective = 3;

template <size_t kCount>
bool is_among(std::string_view word, const std::string_view (&words)[kCount]) {
  return std::find(std::begin(words), std::end(words), word) != std::end(words);
}

// A name's words, in lower case and with nothing between them.
class Words {
 public:
  explicit Words(std::string_view name) {
    size_t length = 0;
    for (const char c : name) {
      if (c != '_' && c != '-' && c != ' ' && c != '.') {
        letters_[length++] = c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
      } else if (length > starts_[count_]) {
        starts_[++count_] = length;
      }
    }
    if (length > starts_[count_]) starts_[++count_] = length;
  }

  size_t count() const { return count_; }
  std::string_view joined(size_t first, size_t count) const {
    return {letters_ + starts_[first], size_t{starts_[first + count]} - starts_[first]};
  }

 private:
  char letters_[kMaxLength];
  unsigned char starts_[kMaxLength + 1] = {};
  size_t count_ = 0;
};

}  // namespace

bool names_a_wait(std::string_view name) {
  if (name == "rank_wait") return true;
  if (name.size() > kMaxLength || name.find(':') != name.npos) return false;
  const Words words(name);
  for (size_t count = 1; count <= std::min(words.count(), kMaxWordsOfCollective); ++count) {
    if (is_among(words.joined(0, count), kCollectives) ||
        is_among(words.joined(words.count() - count, count), kCollectives)) {
      return true;
    }
  }
  bool has_transfer = false;
  for (size_t word = 0; word < words.count(); ++word) {
    if (is_among(words.joined(word, 1), kTransfers)) {
      has_transfer = true;
    } else if (!is_among(words.joined(word, 1), kDirections)) {
      return false;
    }
  }
  return has_transfer;
}

}  // namespace gputrail
