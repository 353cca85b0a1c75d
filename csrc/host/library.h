// A vendor's shared library, opened at run time, and its functions.
#pragma once

#include <dlfcn.h>

#include <functional>
#include <stdexcept>
#include <string>

namespace jax_mma {

// A library is never closed, because loaded kernels live as long as the process.
class Library {
 public:
  explicit Library(const std::string& name)
      : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error(std::string("cannot open the GPU driver: ") + dlerror());
  }

  template <class Signature>
  Signature* find(const char* function) const {
    void* symbol = dlsym(handle_, function);
    if (!symbol) throw std::runtime_error(name_ + " lacks " + function + "; update the driver");
    return reinterpret_cast<Signature*>(symbol);
  }

 private:
  std::string name_;
  void* handle_;
};

// Gives the text of a status, or null if there is none.
using DescribeStatus = std::function<const char*(int)>;

// Wraps a function that returns 0 for success, and throws if it returns anything else.
template <class Signature>
class CheckedFunction {
 public:
  CheckedFunction(const Library& library, const char* name, DescribeStatus describe)
      : name_(name), function_(library.find<Signature>(name)), describe_(std::move(describe)) {}

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    const int status = function_(arguments...);
    if (status == 0) return;
    const char* text = describe_(status);
    throw std::runtime_error(std::string(name_) + " failed with " +
                             (text ? text : "error " + std::to_string(status)));
  }

 private:
  const char* name_;
  Signature* function_;
  DescribeStatus describe_;
};

}  // namespace jax_mma
