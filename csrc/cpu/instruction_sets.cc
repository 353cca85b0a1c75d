#include "instruction_sets.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jax_mma::cpu {

// clang-format off
namespace portable { Kernel kernel_for(Variant); }
namespace avx2 { Kernel kernel_for(Variant); }
namespace avx_vnni { Kernel kernel_for(Variant); }
namespace avx512 { Kernel kernel_for(Variant); }
namespace avx512_bf16 { Kernel kernel_for(Variant); }
// clang-format on

namespace {

#ifdef __x86_64__
// Older versions of clang cannot ask __builtin_cpu_supports for these.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}
#endif

// These are the features that CMakeLists.txt compiles each build with.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool has_dot_products =
      __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  if (has_avx512 && has_dot_products) sets.push_back({"avx512_bf16", avx512_bf16::kernel_for});
  if (has_avx512) sets.push_back({"avx512", avx512::kernel_for});
  if (has_avx2 && has_avx_vnni()) sets.push_back({"avx_vnni", avx_vnni::kernel_for});
  if (has_avx2) sets.push_back({"avx2", avx2::kernel_for});
#endif
  sets.push_back({"portable", portable::kernel_for});
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& supported_instruction_sets() {
  // This is never destroyed, because XLA's threads may outlive static destructors.
  static const auto& sets = *new std::vector(detect());
  return sets;
}

}  // namespace jax_mma::cpu
