// The XLA FFI handler of the CPU kernel, and the Python module that hands it to JAX.
#include <nanobind/nanobind.h>

#include <stdexcept>
#include <string>

#include "call.h"
#include "instruction_sets.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mma::cpu {
namespace {

namespace nb = nanobind;

// Raise this and its twin in jax_mma/runtime/cpu.py whenever the call's meaning changes.
constexpr int kInterfaceVersion = 2;

Kernel find_kernel(std::string_view instruction_set, Types types) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.name != instruction_set) continue;
    const Kernel kernel = set.kernel_for(types);
    require(kernel, "the CPU kernel does not multiply these types");
    return kernel;
  }
  throw std::invalid_argument("the program was compiled for " + std::string(instruction_set) +
                              ", which this processor lacks; compile it here, or with "
                              "JAX_MMA_CPU_VECTORS set to what both machines have");
}

// No exception may cross into XLA.
ffi::Error multiply(ffi::ThreadPool pool, ffi::AnyBuffer values, ffi::AnyBuffer indices,
                    ffi::AnyBuffer tokens, ffi::RemainingArgs scales,
                    ffi::Result<ffi::AnyBuffer> output, std::string_view instruction_set,
                    Sizes batch, Sizes weight_strides, Sizes token_strides,
                    int64_t max_threads) try {
  Call call{values, indices, tokens, std::nullopt, *output, batch, weight_strides, token_strides};
  if (!scales.empty()) call.scales = scales.get<ffi::AnyBuffer>(0).value();
  call.check();
  const Kernel kernel = find_kernel(instruction_set, call.types());

  const int64_t threads = std::max<int64_t>(1, std::min(max_threads, pool.num_threads()));
  const TaskGrid grid(call.token_count(), call.rows(), ceil_div(threads, call.batch_size()));
  parallel_for(pool, threads, call.batch_size() * grid.size(), [&](int64_t task) {
    kernel(call.product(task / grid.size()), grid[task % grid.size()]);
  });
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_mma: ") + error.what() +
                              ". backend=\"xla\" runs the product without jax_mma's kernels.");
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(kMultiplyOnCpu, multiply,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<Sizes>("batch")
                                  .Attr<Sizes>("weight_strides")
                                  .Attr<Sizes>("token_strides")
                                  .Attr<int64_t>("most_threads"));

}  // namespace

NB_MODULE(_jax_mma_cpu, module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  module.def("handler", [] { return nb::capsule(reinterpret_cast<void*>(kMultiplyOnCpu)); });
  module.def("instruction_sets", [] {
    nb::list names;
    for (const InstructionSet& set : supported_instruction_sets()) {
      names.append(nb::str(set.name.data(), set.name.size()));
    }
    return names;
  });
}

}  // namespace jax_mma::cpu
