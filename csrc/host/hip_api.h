// The part of the HIP runtime's C interface that the launcher uses, declared here so that building
// needs no SDK.
#pragma once

namespace jax_mma::hip {

using Error = int;
using Module = void*;
using Function = void*;
using Stream = void*;

// Each type is that of the runtime's function of the same name.
using hipGetErrorString = const char*(Error error);
using hipGetDevice = Error(int* device);
using hipModuleLoadData = Error(Module* module, const void* image);
using hipModuleGetFunction = Error(Function* function, Module module, const char* name);
using hipModuleLaunchKernel = Error(Function function, unsigned grid_x, unsigned grid_y,
                                    unsigned grid_z, unsigned block_x, unsigned block_y,
                                    unsigned block_z, unsigned shared_bytes, Stream stream,
                                    void** parameters, void** extra);

}  // namespace jax_mma::hip
