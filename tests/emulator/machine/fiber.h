// A function with a stack of its own, which can pause in the middle.
#pragma once

#include <setjmp.h>

#include <functional>

namespace jax_mma::emulator {

class Fiber {
 public:
  // `body` must not throw. Destroying a paused fiber does not unwind it.
  explicit Fiber(std::function<void()> body);
  Fiber(const Fiber&) = delete;
  ~Fiber();

  // Runs the body until it pauses or returns. After a return, the next call starts it again.
  void resume();
  void pause();

 private:
  static void enter();

  std::function<void()> body_;
  char* mapping_;
  bool entered_ = false;
  jmp_buf inside_, outside_;
};

}  // namespace jax_mma::emulator
