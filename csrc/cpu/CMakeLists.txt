# The kernel for CPUs. It is an extension of its own, which stands beside the package.
nanobind_add_module(_jax_mma_cpu NOMINSIZE instruction_sets.cc module.cc)
target_include_directories(_jax_mma_cpu SYSTEM PRIVATE "${JAXLIB_DIRECTORY}/include")
target_compile_options(_jax_mma_cpu PRIVATE -Wall -Wextra)
install(TARGETS _jax_mma_cpu LIBRARY DESTINATION .)

# Compiles kernel.cc into namespace jax_mma::cpu::<name>. No other file gets these flags.
function(add_kernel name)
  add_library(kernel_${name} OBJECT kernel.cc)
  set_target_properties(kernel_${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(kernel_${name} PRIVATE JAX_MMA_INSTRUCTION_SET=${name})
  # Optimised in every build type: the linker could hand an out-of-line copy of a function such as
  # std::min, with these instructions in it, to code that runs on any processor.
  target_compile_options(kernel_${name} PRIVATE -O3 -Wall -Wextra ${ARGN})
  target_link_libraries(_jax_mma_cpu PRIVATE kernel_${name})
endfunction()

add_kernel(portable)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)
if(TARGETS_X86_64)
  # instruction_sets.cc asks the processor for the same features.
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw)
  add_kernel(avx2 ${avx2})
  add_kernel(avx_vnni ${avx2} -mavxvnni)
  add_kernel(avx512 ${avx512})
  add_kernel(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni)
endif()
