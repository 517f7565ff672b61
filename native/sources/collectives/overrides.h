// Overrides virtual methods for one object, as a subclass would have, by giving that object a copy
// of its class's virtual table. PyTorch's own code and tables are not written to.
//
// This follows the Itanium C++ ABI, which all compilers on Linux use: an object begins with a
// pointer to its methods, and the two words before those are its offset and its type.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

namespace gputrail::collectives {

// `State` is kept with the object, and the class has at most `kMaxMethods` virtual methods.
template <class State, size_t kMaxMethods>
class Overrides {
 public:
  // Nothing changes for the object until install().
  template <class... Args>
  Overrides(void* object, size_t method_count, Args&&... args)
      : state{std::forward<Args>(args)...}, object_(object), original_(methods_of(object)) {
    words_[0] = this;
    std::copy(original_ - 2, original_ + method_count, words_ + 1);
  }

  template <class Method>
  void set(size_t slot, Method* method) {
    words_[kFirstMethod + slot] = reinterpret_cast<void*>(method);
  }

  // Other threads may be calling the object, and get either table.
  static void install(std::unique_ptr<Overrides> overrides) {
    Overrides* const kept = overrides.release();
    point(kept->object_, kept->words_ + kFirstMethod);
  }

  // The override of the destructor calls this, and then the original.
  static std::unique_ptr<Overrides> remove(void* object) {
    std::unique_ptr<Overrides> overrides(&of(object));
    point(object, overrides->original_);
    return overrides;
  }

  template <class Method>
  static bool has(const void* object, size_t slot, Method* method) {
    return methods_of(object)[slot] == reinterpret_cast<void*>(method);
  }

  static Overrides& of(const void* object) {
    return *static_cast<Overrides*>(methods_of(object)[-kFirstMethod]);
  }

  template <class Result, class... Args>
  Result call_original(size_t slot, Args... args) const {
    return reinterpret_cast<Result (*)(void*, Args...)>(original_[slot])(object_, args...);
  }

  State state;

 private:
  static constexpr ptrdiff_t kFirstMethod = 3;  // after `this`, the offset and the type

  static void* const* methods_of(const void* object) {
    return __atomic_load_n(static_cast<void* const* const*>(object), __ATOMIC_ACQUIRE);
  }
  static void point(void* object, void* const* methods) {
    __atomic_store_n(static_cast<void* const**>(object), methods, __ATOMIC_RELEASE);
  }

  void* const object_;
  void* const* const original_;
  void* words_[kFirstMethod + kMaxMethods];
};

}  // namespace gputrail::collectives
