// The few driver calls that mxgen makes. They enforce the documented rules and run nothing.
// MOCK_* variables set what the driver reports, and each launch adds a line of JSON to the file MOCK_LOG.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400 };
constexpr int GPUS = 2, RELAXED_CAPTURE = 2, CAPTURE_UNSUPPORTED = 900;

struct Context { int device; unsigned green_sms = 0; };
struct Library { int params_bytes; };
struct Kernel { Library* library; std::string name; unsigned shared_limits[GPUS] = {48 << 10, 48 << 10}; Context* only_in = nullptr; };
struct Resource { int type; char padding[92]; unsigned sms; };
struct Attribute { int id; alignas(8) unsigned value[16]; };
struct Config { unsigned grid[3], block[3], shared_bytes; void* stream; Attribute* attributes; unsigned attribute_count; };
struct Map { uint64_t address, flags, type, swizzle, rank, shape[3], strides[2], box[3], unused[3]; };

Context contexts[GPUS] = {{0}, {1}};
std::map<void*, Context*> green_streams;
thread_local std::vector<Context*> stack;
thread_local int capture_mode = 0;
pid_t started_by = 0;
std::mutex log_lock;

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
Context* current() { return stack.empty() ? nullptr : stack.back(); }
int started() { return started_by == getpid() ? SUCCESS : NOT_INITIALIZED; }

// Stream 0 is the current context's, and any stream that no green context made is the primary one's.
Context* owner(void* stream) {
    const auto green = green_streams.find(stream);
    return green != green_streams.end() ? green->second : stream ? &contexts[current()->device] : current();
}

int place(Map* map, uint64_t address) {
    if (!current()) return INVALID_CONTEXT;
    if (uintptr_t(map) % 128 || address % (map->type >= 14 ? 32 : 16) || !address) return INVALID_VALUE;
    map->address = address, map->flags = ~0ull;
    return SUCCESS;
}

}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
    void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(self, name);
    return SUCCESS;
}

int cuDriverGetVersion(int* version) { return *version = setting("MOCK_VERSION", 13000), SUCCESS; }

int cuInit(unsigned) {
    if (!started_by) started_by = getpid();
    return setting("MOCK_INIT_STATUS", started());
}

int cuDeviceGetCount(int* count) { return *count = GPUS, started(); }
int cuDeviceGet(int* device, int index) { return *device = index, index < GPUS ? started() : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Mock %d", device), started(); }

int cuDeviceGetAttribute(int* value, int attribute, int) {
    const int capability = setting("MOCK_CAPABILITY", 90);
    *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : attribute == 16 ? 132 : -1;
    return *value < 0 ? INVALID_VALUE : started();
}

int cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = &contexts[device], started(); }
int cuCtxGetCurrent(Context** context) { return *context = current(), started(); }
int cuCtxGetDevice(int* device) { return current() ? *device = current()->device, started() : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(Context* context) { return stack.push_back(context), started(); }

int cuCtxPopCurrent_v2(Context** context) {
    if (!current()) return INVALID_CONTEXT;
    if (context) *context = current();
    return stack.pop_back(), SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), SUCCESS; }

// For the tests alone. The context's address also serves as a stream of it.
Context* mock_green_context(int device, unsigned sms) {
    Context* green = new Context{device, sms};
    return green_streams[green] = green;
}

int cuStreamGetGreenCtx(void* stream, Context** green) {
    if (setting("MOCK_VERSION", 13000) < 12040) abort();  // such a driver has no such function
    if (!current()) return INVALID_CONTEXT;
    return *green = owner(stream)->green_sms ? owner(stream) : nullptr, SUCCESS;
}

int cuGreenCtxGetDevResource(Context* green, Resource* resource, int type) {
    return resource->type = type, resource->sms = green->green_sms, type == 1 ? SUCCESS : INVALID_VALUE;
}

// An image is the size of its kernel's one argument, in decimal.
int cuLibraryLoadData(Library** library, const char* image) { return *library = new Library{atoi(image)}, started(); }
int cuLibraryGetKernel(Kernel** kernel, Library* library, const char* name) { return *kernel = new Kernel{library, name}, SUCCESS; }

int cuKernelGetFunction(Kernel** function, Kernel* kernel) {
    if (!current()) return INVALID_CONTEXT;
    if (setting("MOCK_CAPTURING", 0) && capture_mode != RELAXED_CAPTURE) return CAPTURE_UNSUPPORTED;
    *function = new Kernel{*kernel};
    return (*function)->only_in = current(), setting("MOCK_LOAD_STATUS", SUCCESS);
}

int cuKernelSetAttribute(int attribute, int value, Kernel* kernel, int device) {
    if (attribute != 8 || value > 232448) return INVALID_VALUE;
    return kernel->shared_limits[device] = value, SUCCESS;
}

int cuTensorMapEncodeTiled(Map* map, int type, unsigned rank, uint64_t address, const uint64_t* shape, const uint64_t* strides,
                           const unsigned* box, const unsigned* steps, int interleave, int swizzle, int promotion, int fill) {
    const bool padded = type == 14 || type == 15;
    if (rank < 1 || rank > 3 || (type > 2 && !padded) || interleave || swizzle > 3 || promotion > 3 || fill) return INVALID_VALUE;
    const unsigned box_bytes = padded ? box[0] : box[0] << type;
    if (box_bytes % 16 || (swizzle && box_bytes > 16u << swizzle)) return INVALID_VALUE;
    if (padded && (box[0] != 128 || shape[0] % 128 || swizzle % 3)) return INVALID_VALUE;
    *map = {0, 0, uint64_t(type), uint64_t(swizzle), rank};
    for (unsigned axis = 0; axis < rank; ++axis) {
        if (shape[axis] - 1 >= 1ull << 32 || box[axis] - 1 >= 256 || steps[axis] != 1) return INVALID_VALUE;
        map->shape[axis] = shape[axis], map->box[axis] = box[axis];
        if (!axis) continue;
        if (strides[axis - 1] % (padded ? 32 : 16) || strides[axis - 1] >> 40) return INVALID_VALUE;
        map->strides[axis - 1] = strides[axis - 1];
    }
    return place(map, address);
}

int cuTensorMapReplaceAddress(Map* map, uint64_t address) { return map->rank ? place(map, address) : INVALID_VALUE; }

int cuLaunchKernelEx(const Config* config, Kernel* kernel, unsigned char** arguments, void** extra) {
    if (!current()) return INVALID_CONTEXT;
    const Context* context = owner(config->stream);
    if (kernel->only_in && kernel->only_in != context) return INVALID_HANDLE;
    if (extra || config->shared_bytes > kernel->shared_limits[context->device] || config->block[0] > 1024) return INVALID_VALUE;
    if (!config->grid[0] || config->grid[1] - 1 >= 65535 || config->grid[2] - 1 >= 65535) return INVALID_VALUE;
    for (unsigned i = 0; i < config->attribute_count; ++i) {
        if (config->attributes[i].id == 4 && config->grid[0] % config->attributes[i].value[0]) return INVALID_VALUE;
    }
    if (const int status = setting("MOCK_LAUNCH_STATUS", SUCCESS)) return status;
    usleep(50);  // time for another thread to spoil the arguments, if it can

    const std::lock_guard<std::mutex> lock(log_lock);
    FILE* log = fopen(getenv("MOCK_LOG"), "a");
    fprintf(log, R"({"name": "%s", "gpu": %d, "green_sms": %u, )", kernel->name.c_str(), context->device, context->green_sms);
    fprintf(log, R"("stream": %zu, )", size_t(config->stream));
    fprintf(log, R"("grid": [%u, %u, %u], )", config->grid[0], config->grid[1], config->grid[2]);
    fprintf(log, R"("block": [%u, %u, %u], )", config->block[0], config->block[1], config->block[2]);
    fprintf(log, R"("shared_bytes": %u, "attributes": [)", config->shared_bytes);
    for (unsigned i = 0; i < config->attribute_count; ++i) {
        const Attribute& attribute = config->attributes[i];
        fprintf(log, "%s[%d, %u, %u, %u]", i ? ", " : "", attribute.id, attribute.value[0], attribute.value[1], attribute.value[2]);
    }
    fprintf(log, R"(], "params": ")");
    for (int i = 0; i < kernel->library->params_bytes; ++i) fprintf(log, "%02x", arguments[0][i]);
    fprintf(log, "\"}\n");
    return fclose(log), SUCCESS;
}

}  // extern "C"
