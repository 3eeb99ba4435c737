// run_exports NAME M BUFFER...: launches one of several exports, and prints its GPU time in microseconds.
// A BUFFER is the file of an input, or "BYTES>FILE" for an output. exports.inc has the headers, and lists EXPORTS.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "exports.inc"

constexpr int CALLS = 50, REPLAYS = 21;  // as tests/gpu/test_export_gpu.py times the op

void must(int status) {
    if (status) fprintf(stderr, "%s\n", cudaGetErrorName(cudaError_t(status))), exit(1);
}

void* poisoned(size_t bytes) {
    void* memory = nullptr;
    if (bytes) must(cudaMalloc(&memory, bytes)), must(cudaMemset(memory, 0xFF, bytes));
    return memory;
}

template <typename Buffers>
void run(int (*launch)(int, const Buffers*, cudaStream_t), size_t workspace_bytes, int m, const std::vector<std::string>& files) {
    Buffers buffers = {};
    void** pointers = reinterpret_cast<void**>(&buffers);
    for (size_t i = 0; i < files.size(); ++i) {
        if (files[i].find('>') != std::string::npos) {
            pointers[i] = poisoned(std::stoull(files[i]));
            continue;
        }
        std::ostringstream contents;
        contents << std::ifstream(files[i], std::ios::binary).rdbuf();
        const std::string bytes = contents.str();
        must(cudaMemcpy(pointers[i] = poisoned(bytes.size()), bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
    }
    buffers.workspace = poisoned(buffers.workspace_bytes = workspace_bytes);
    must(cudaDeviceSynchronize());

    // The first launch of all is captured, so kernels must load during a capture.
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    must(cudaStreamCreate(&stream));
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < CALLS; ++i) must(launch(m, &buffers, stream));
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiate(&replay, graph, 0));
    cudaEvent_t events[REPLAYS + 1];
    for (cudaEvent_t& each : events) must(cudaEventCreate(&each));
    for (cudaEvent_t each : events) must(cudaGraphLaunch(replay, stream)), must(cudaEventRecord(each, stream));
    must(cudaStreamSynchronize(stream));
    float milliseconds[REPLAYS];
    for (int i = 0; i < REPLAYS; ++i) must(cudaEventElapsedTime(&milliseconds[i], events[i], events[i + 1]));
    printf("%f\n", 1e3 * *std::min_element(milliseconds, milliseconds + REPLAYS) / CALLS);

    must(launch(m, &buffers, nullptr));
    for (size_t i = 0; i < files.size(); ++i) {
        if (const size_t arrow = files[i].find('>'); arrow != std::string::npos) {
            std::string bytes(std::stoull(files[i]), 0);
            must(cudaMemcpy(bytes.data(), pointers[i], bytes.size(), cudaMemcpyDeviceToHost));
            std::ofstream(files[i].substr(arrow + 1), std::ios::binary) << bytes;
        }
    }
}

int main(int count, char** words) {
    const std::string name = words[1];
#define EXPORT(each) \
    if (name == #each) return run(each##_launch, each##_workspace_bytes(), atoi(words[2]), {words + 3, words + count}), 0;
    EXPORTS
    return 2;
}
