// The XLA FFI handler of the CPU kernel, and the Python module that hands it to JAX.
#include <nanobind/nanobind.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "call.h"
#include "instruction_sets.h"
#include "schedule.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mma::cpu {
namespace {

namespace nb = nanobind;

// Raise this and its twin in jax_mma/runtime/cpu.py whenever the call's meaning changes.
constexpr int kInterfaceVersion = 4;

Kernel find_kernel(std::string_view instruction_set, Variant variant) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.name != instruction_set) continue;
    const Kernel kernel = set.kernel_for(variant);
    require(kernel.multiply, "the CPU kernel does not multiply these types");
    return kernel;
  }
  throw std::invalid_argument("the program was compiled for " + std::string(instruction_set) +
                              ", which this processor lacks; compile it here, or with "
                              "JAX_MMA_CPU_VECTORS set to what both machines have");
}

Layout layout_named(std::string_view name) {
  if (name == "SPARSE") return Layout::kSparse;
  return name == "K_MAJOR" ? Layout::kKMajor : Layout::kMMajor;
}

Type weight_type_named(std::string_view name) {
  using enum Type;
  constexpr std::pair<std::string_view, Type> kTypes[] = {
      {"f32", kF32},   {"f16", kF16}, {"bf16", kBF16}, {"e4m3", kE4M3}, {"e5m2", kE5M2},
      {"e2m1", kE2M1}, {"s8", kS8},   {"u8", kU8},     {"s4", kS4},     {"u4", kU4}};
  for (const auto& [each, type] : kTypes) {
    if (each == name) return type;
  }
  throw std::invalid_argument("the CPU kernel was given a type that it does not know");
}

std::vector<Step> steps_from(ffi::Span<const int32_t> words) {
  std::vector<Step> steps(words.size() * sizeof(int32_t) / sizeof(Step));
  if (!steps.empty()) std::memcpy(steps.data(), words.begin(), steps.size() * sizeof(Step));
  return steps;
}

// `counts` are those of each weight's indices and groups, and of the call's three further lists.
// `scale_terms` has an element for each weight.
void take_operands(Call& call, ffi::RemainingArgs operands, Sizes counts, Sizes scale_terms) {
  require(counts.size() == 5, "the CPU kernel has five kinds of further operands");
  size_t next = 0;
  const auto take_one = [&] {
    const auto buffer = operands.get<ffi::AnyBuffer>(next++);
    require(buffer.has_value(), "an operand of the CPU kernel is missing");
    return *buffer;
  };
  const auto take = [&](int64_t count) {
    Buffers buffers;
    for (int64_t i = 0; i < count; ++i) buffers.push_back(take_one());
    return buffers;
  };
  for (const int64_t own_terms : scale_terms) {
    call.weights.push_back({take_one(), take(counts[0]), take(counts[1]), uint32_t(own_terms)});
  }
  call.token_scales = take(counts[2]);
  call.terms = take(counts[3]);
  call.ragged = take(counts[4]);
}

// No exception may cross into XLA.
ffi::Error multiply(ffi::ThreadPool pool, ffi::AnyBuffer tokens, ffi::RemainingArgs others,
                    ffi::Result<ffi::AnyBuffer> output, ffi::Result<ffi::AnyBuffer> packed,
                    std::string_view instruction_set, std::string_view layout,
                    std::string_view weight_type, bool has_integer_sums, Sizes operand_counts,
                    Sizes scale_terms, ffi::Span<const int32_t> steps, int64_t group_size,
                    int64_t group_rows, bool has_k_major_groups, Sizes batch, Sizes batch_strides,
                    int64_t max_threads) try {
  Call call{.tokens = tokens,
            .output = *output,
            .packed = *packed,
            .steps = steps_from(steps),
            .layout = layout_named(layout),
            .weight_type = weight_type_named(weight_type),
            .has_integer_sums = has_integer_sums,
            .group_size = group_size,
            .group_rows = group_rows,
            .has_k_major_groups = has_k_major_groups,
            .batch = batch,
            .batch_strides = batch_strides};
  take_operands(call, others, operand_counts, scale_terms);
  call.check();
  const Kernel kernel = find_kernel(instruction_set, call.variant());
  const int64_t threads = std::max<int64_t>(1, std::min(max_threads, pool.num_threads()));
  (call.ragged.empty() ? run_batch : run_groups)(call, kernel, pool, threads);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_mma: ") + error.what() +
                              ". backend=\"xla\" runs the product without jax_mma's kernels.");
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(kMultiplyOnCpu, multiply,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<std::string_view>("layout")
                                  .Attr<std::string_view>("weight_type")
                                  .Attr<bool>("has_integer_sums")
                                  .Attr<Sizes>("operand_counts")
                                  .Attr<Sizes>("scale_terms")
                                  .Attr<ffi::Span<const int32_t>>("steps")
                                  .Attr<int64_t>("group_size")
                                  .Attr<int64_t>("group_rows")
                                  .Attr<bool>("has_k_major_groups")
                                  .Attr<Sizes>("batch")
                                  .Attr<Sizes>("batch_strides")
                                  .Attr<int64_t>("max_threads"));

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
