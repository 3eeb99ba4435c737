// The few runtime calls that an export makes, on top of the mock driver. It is built with CUDA's own headers.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <string>

namespace {

CUcontext made_current() {
    CUcontext context = nullptr;
    cuInit(0), cuCtxGetCurrent(&context);
    if (!context) cuDevicePrimaryCtxRetain(&context, 0), cuCtxPushCurrent(context);
    return context;
}

std::map<const void*, CUkernel>& kernels() {
    static std::map<const void*, CUkernel> registered;
    return registered;
}

}  // namespace

// In place of what nvcc adds for each kernel.
int mock_register(const void* function, const char* name, int params_bytes) {
    CUlibrary library;
    cuLibraryLoadData(&library, std::to_string(params_bytes).c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    return cuLibraryGetKernel(&kernels()[function], library, name);
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaError_t(cuDriverGetVersion(version)); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                             cudaDriverEntryPointQueryResult*) {
    return cudaError_t(cuGetProcAddress(name, function, version, flags, nullptr));
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
    made_current();
    return cudaError_t(cuKernelSetAttribute(CUfunction_attribute(attribute), value, kernels().at(function), 0));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* given, const void* function, void** arguments) {
    made_current();
    static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));
    const dim3 grid = given->gridDim, block = given->blockDim;
    const CUlaunchConfig config = {grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(given->dynamicSmemBytes),
                                   given->stream, reinterpret_cast<CUlaunchAttribute*>(given->attrs), given->numAttrs};
    return cudaError_t(cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(kernels().at(function)), arguments, nullptr));
}
