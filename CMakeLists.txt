cmake_minimum_required(VERSION 3.19)
project(jax_mma LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# jaxlib ships XLA's FFI headers. Finding the package without importing it spares its dependencies.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIRECTORY OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(_jax_mma_launcher NOMINSIZE
  csrc/host/cuda_driver.cc csrc/host/hip_driver.cc
  csrc/host/launcher.cc csrc/host/module.cc csrc/host/record.cc)
target_include_directories(_jax_mma_launcher SYSTEM PRIVATE "${JAXLIB_DIRECTORY}/include")
target_compile_options(_jax_mma_launcher PRIVATE -Wall -Wextra)
target_link_libraries(_jax_mma_launcher PRIVATE ${CMAKE_DL_LIBS})

add_subdirectory(csrc/cpu)

# The extension stands beside the package, so that a checkout's jax_mma/ can shadow the installed one
# and still find it.
install(TARGETS _jax_mma_launcher LIBRARY DESTINATION .)
install(DIRECTORY csrc/device DESTINATION jax_mma/compiler)
