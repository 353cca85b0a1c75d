// The XLA FFI handlers, and the Python module that hands them to JAX.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <atomic>
#include <stdexcept>
#include <vector>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mma {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

// Each launcher is opened on first use. It is never destroyed, because XLA's threads may outlive
// static destructors.
using GetLauncher = Launcher&();

Launcher& cuda_launcher() {
  static Launcher& launcher = *new Launcher(open_cuda_driver("libcuda.so.1"));
  return launcher;
}

Launcher& rocm_launcher() {
  // JAX's plugin links this very name, so both get the same copy of the runtime.
  static Launcher& launcher = *new Launcher(open_hip_driver("libamdhip64.so.7"));
  return launcher;
}

// These launch through a library that stands in for a vendor's driver on the CPU, such as the
// tests' emulator.
std::atomic<Launcher*> cuda_stand_in = nullptr, rocm_stand_in = nullptr;

// No exception may cross into XLA.
template <class Action>
ffi::Error guarded(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_mma: ") + error.what() +
                                ". backend=\"xla\" runs the product without jax_mma's kernels.");
  }
}

// XLA packs 4-bit types, though the oldest supported header counts a byte for each element.
size_t bytes_of(const ffi::AnyBuffer& buffer) {
  const bool four_bit = buffer.element_type() == ffi::S4 || buffer.element_type() == ffi::F4E2M1FN;
  return four_bit ? (buffer.element_count() + 1) / 2 : buffer.size_bytes();
}

std::vector<Buffer> buffers_of(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  buffers.reserve(operands.size() + results.size());
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    buffers.push_back({buffer.untyped_data(), bytes_of(buffer)});
  };
  for (size_t i = 0; i < operands.size(); ++i) add(operands.get<ffi::AnyBuffer>(i).value());
  for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value());
  return buffers;
}

// The binary is loaded here, because loading during execution could deadlock with a collective that
// another device has begun.
template <GetLauncher launcher>
ffi::Error prepare(std::string_view record, std::string_view binary) {
  return guarded([&] { launcher().load(Record::decode(record), binary); });
}

template <GetLauncher launcher>
ffi::Error execute(Driver::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view record, std::string_view binary) {
  return guarded([&] {
    launcher().launch(Record::decode(record), binary, buffers_of(operands, results), stream);
  });
}

template <std::atomic<Launcher*>& launcher>
ffi::Error execute_on_stand_in(ffi::RemainingArgs operands, ffi::RemainingRets results,
                               std::string_view record, std::string_view binary) {
  return guarded([&] {
    // The CPU has no stream. In its place the stand-in gets the buffers, to check accesses against.
    const std::vector<Buffer> buffers = buffers_of(operands, results);
    struct {
      const Buffer* buffers;
      size_t operand_count, result_count;
    } stream{buffers.data(), operands.size(), results.size()};
    launcher.load()->launch(Record::decode(record), binary, buffers, &stream);
  });
}

template <class Binding>
auto with_kernel_attributes(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("record")
      .template Attr<std::string_view>("binary");
}

nb::capsule capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

struct OpaqueStream;

template <GetLauncher launcher>
nb::dict gpu_handlers() {
  XLA_FFI_DEFINE_HANDLER(kPrepare, prepare<launcher>,
                         with_kernel_attributes(ffi::Ffi::BindPrepare()),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kExecute, execute<launcher>,
                         with_kernel_attributes(ffi::Ffi::Bind()
                                                    .Ctx<ffi::PlatformStream<OpaqueStream*>>()
                                                    .RemainingArgs()
                                                    .RemainingRets()),
                         {ffi::Traits::kCmdBufferCompatible});
  nb::dict stages;
  stages["prepare"] = capsule(kPrepare);
  stages["execute"] = capsule(kExecute);
  return stages;
}

template <std::atomic<Launcher*>& launcher, auto open_driver>
nb::capsule open_stand_in(const std::string& library) {
  XLA_FFI_DEFINE_HANDLER(kExecute, execute_on_stand_in<launcher>,
                         with_kernel_attributes(ffi::Ffi::Bind().RemainingArgs().RemainingRets()));
  launcher = new Launcher(open_driver(library));
  return capsule(kExecute);
}

}  // namespace

NB_MODULE(_jax_mma_launcher, module) {
  module.def("cuda_handlers", gpu_handlers<cuda_launcher>);
  module.def("rocm_handlers", gpu_handlers<rocm_launcher>);
  module.def("open_cuda_stand_in", open_stand_in<cuda_stand_in, open_cuda_driver>);
  module.def("open_rocm_stand_in", open_stand_in<rocm_stand_in, open_hip_driver>);
}

}  // namespace jax_mma
