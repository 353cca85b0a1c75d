// The XLA FFI handlers, and the Python module that hands them to JAX.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <atomic>
#include <stdexcept>
#include <vector>

#include "cuda_driver.h"
#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mma {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

// Launchers are never destroyed, because XLA's threads may outlive static destructors.
Launcher& cuda_launcher() {
  static Launcher& launcher = *new Launcher(open_cuda_driver("libcuda.so.1"));
  return launcher;
}

std::atomic<Launcher*> stand_in_launcher = nullptr;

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

// Loading during execution could deadlock with a collective that another device has begun.
ffi::Error prepare_on_cuda(std::string_view record, std::string_view binary) {
  return guarded([&] { cuda_launcher().load(Record::decode(record), binary); });
}

ffi::Error execute_on_cuda(Driver::Stream stream, ffi::RemainingArgs operands,
                           ffi::RemainingRets results, std::string_view record,
                           std::string_view binary) {
  return guarded([&] {
    cuda_launcher().launch(Record::decode(record), binary, buffers_of(operands, results), stream);
  });
}

ffi::Error execute_on_stand_in(ffi::RemainingArgs operands, ffi::RemainingRets results,
                               std::string_view record, std::string_view binary) {
  return guarded([&] {
    Launcher* launcher = stand_in_launcher;
    if (!launcher) throw std::runtime_error("no stand-in driver is open");
    // The CPU has no stream. In its place the stand-in gets the buffers, to check accesses against.
    const std::vector<Buffer> buffers = buffers_of(operands, results);
    struct {
      const Buffer* buffers;
      size_t operand_count, result_count;
    } stream{buffers.data(), operands.size(), results.size()};
    launcher->launch(Record::decode(record), binary, buffers, &stream);
  });
}

template <class Binding>
auto with_kernel_attributes(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("record")
      .template Attr<std::string_view>("binary");
}

struct OpaqueStream;

XLA_FFI_DEFINE_HANDLER_SYMBOL(kPrepareOnCuda, prepare_on_cuda,
                              with_kernel_attributes(ffi::Ffi::BindPrepare()),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    kExecuteOnCuda, execute_on_cuda,
    with_kernel_attributes(
        ffi::Ffi::Bind().Ctx<ffi::PlatformStream<OpaqueStream*>>().RemainingArgs().RemainingRets()),
    {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    kExecuteOnStandIn, execute_on_stand_in,
    with_kernel_attributes(ffi::Ffi::Bind().RemainingArgs().RemainingRets()));

nb::capsule capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace

NB_MODULE(_jax_mma_launcher, module) {
  module.def("cuda_handlers", [] {
    nb::dict stages;
    stages["prepare"] = capsule(kPrepareOnCuda);
    stages["execute"] = capsule(kExecuteOnCuda);
    return stages;
  });
  module.def("open_stand_in", [](const std::string& library) {
    stand_in_launcher = new Launcher(open_cuda_driver(library));
    return capsule(kExecuteOnStandIn);
  });
}

}  // namespace jax_mma
