// ucontext only gets a fiber onto its stack. Later switches use _setjmp and _longjmp, which are as
// portable and, unlike swapcontext, make no system call.
#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include "error.h"

namespace jax_mma::emulator {
namespace {

constexpr size_t kGuardBytes = 64 << 10;  // the largest page size
constexpr size_t kStackBytes = 256 << 10;

thread_local Fiber* entering_fiber;  // makecontext cannot pass a pointer

}  // namespace

Fiber::Fiber(std::function<void()> body) : body_(std::move(body)) {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  require(mapping != MAP_FAILED, "the host has no memory left for a thread's stack");
  mprotect(mapping, kGuardBytes, PROT_NONE);
  mapping_ = static_cast<char*>(mapping);
}

Fiber::~Fiber() { munmap(mapping_, kGuardBytes + kStackBytes); }

void Fiber::resume() {
  if (_setjmp(outside_)) return;
  if (entered_) _longjmp(inside_, 1);
  entered_ = true;
  entering_fiber = this;
  ucontext_t context;
  getcontext(&context);
  context.uc_link = nullptr;
  context.uc_stack.ss_sp = mapping_ + kGuardBytes;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, enter, 0);
  setcontext(&context);
}

void Fiber::pause() {
  if (!_setjmp(inside_)) _longjmp(outside_, 1);
}

void Fiber::enter() {
  Fiber& fiber = *entering_fiber;
  while (true) {
    fiber.body_();
    fiber.pause();
  }
}

}  // namespace jax_mma::emulator
