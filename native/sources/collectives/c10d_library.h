// The part of PyTorch's C++ interface that collectives are followed through, in the loaded library.
//
// Nothing here rests on the layout of a PyTorch class. A symbol's name holds its parameters' types,
// so a method that has changed is not found, and its place in a virtual table is looked up.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

namespace gputrail::collectives {

// An at::Tensor, which is one pointer.
struct Tensor {
  void* impl;
};

// A c10::intrusive_ptr<c10d::Work> that is only passed on. The destructor makes it be returned
// through memory, as the real one is.
struct WorkPointer {
  ~WorkPointer() {}

  void* work;
};

// The virtual methods of a class, in order.
struct VirtualTable {
  void* const* methods = nullptr;
  size_t size = 0;
  std::string symbol;
  void* library = nullptr;  // the one that has it, for dlsym()
};

// Returns an empty table unless a library exports that of this object's class.
VirtualTable virtual_table_of(const void* object);

class Library {
 public:
  // No class of gloo's works comes near this number of virtual methods.
  static constexpr size_t kMaxWorkMethods = 64;

  // Returns null and sets `why_not` if the program has not loaded a PyTorch that has all of this.
  static const Library* loaded(std::string& why_not);

  // Returns the place of a method in every c10d::Backend's table, found by gloo's version of it or
  // else by that in `own`. `names` are its names in different releases, and `parameters` is
  // mangled.
  std::optional<size_t> backend_slot(const VirtualTable& own,
                                     std::initializer_list<const char*> names,
                                     const std::string& parameters) const;

  // Returns nothing for a sparse tensor, or one of a type that is newer than this code.
  std::optional<int64_t> bytes_of(const Tensor& tensor) const;

  struct {
    size_t destroy, sequence_number;
  } backend_slots;
  struct {
    size_t destroy, wait, is_completed;
  } work_slots;
  bool (*work_succeeded)(const void* work);

  // The calling thread's backward pass, or -1. A callback runs once its last gradient is made.
  int (*backward_task)();
  void* (*autograd_engine)();
  void (*queue_callback)(void* engine, std::function<void()> callback);

 private:
  std::string bind_all();
  VirtualTable table_named(const char* symbol) const;

  void* handle_;
  VirtualTable gloo_;
  int32_t (*element_count_)(const Tensor*, int64_t*);
  int32_t (*element_type_)(const Tensor*, int32_t*);
  int32_t (*layout_)(const Tensor*, int32_t*);  // null in older releases
};

}  // namespace gputrail::collectives
