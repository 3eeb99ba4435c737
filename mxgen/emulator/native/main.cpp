// The child process. A request is one line, then its bytes. The reply is "ok" and its bytes, or a report and an exit.
#include <dlfcn.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace {

constexpr int CPU_SECONDS_PER_LAUNCH = 120;

FILE* replies = stdout;

void on_signal(int number, siginfo_t* info, void*) {
    if (number == SIGVTALRM) fail("still running after %d seconds", CPU_SECONDS_PER_LAUNCH);
    if (number == SIGFPE) fail("integer division by zero");
    if (number == SIGSEGV) fail("out of bounds: %p is in no buffer", info->si_addr);
    fail("%s", strsignal(number));
}

void catch_signals() {
    static char memory[1 << 17];
    const stack_t stack = {memory, 0, sizeof memory};
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM}) sigaction(number, &action, nullptr);
}

void receive(void* to, u64 bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) _exit(1);
}

void run_kernel(const char* path) {
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) fail("%s", dlerror());
    launch.entry = reinterpret_cast<void (*)(const void*)>(dlsym(library, launch.name));
    if (!launch.entry) fail("%s", dlerror());
    use_listing(static_cast<const char*>(dlsym(library, "emu_listing")));
    const itimerval limit = {{0, 0}, {CPU_SECONDS_PER_LAUNCH, 0}};
    setitimer(ITIMER_VIRTUAL, &limit, nullptr);
    run_launch();
}

}  // namespace

void fail(const char* format, ...) {
    fprintf(replies, "%s", launch.name ? launch.name : "emulator");
    if (self) fprintf(replies, ", block (%u, %u, %u), thread %d", blockIdx.x, blockIdx.y, blockIdx.z, self->index);
    if (self && self->doing) fprintf(replies, ", in %s", self->doing);
    fputs(": ", replies);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(replies, format, arguments);
    fflush(nullptr);
    _exit(1);
}

int main() {
    replies = fdopen(dup(STDOUT_FILENO), "w");
    dup2(STDERR_FILENO, STDOUT_FILENO);  // for a kernel's printf
    catch_signals();
    static char line[8192], name[1024], path[4096];
    alignas(64) static u8 params[4096];
    while (fgets(line, sizeof line, stdin)) {
        u64 address, bytes;
        int read_only;
        Launch& l = launch;
        if (sscanf(line, "take %lu", &address) == 1) {
            fputs("ok\n", replies);
            fwrite(reinterpret_cast<void*>(address), 1, buffer_bytes(address), replies);
            unmap_buffer(address);
        } else if (sscanf(line, "put %lu %lu %d %1023[^\n]", &address, &bytes, &read_only, name) == 4) {
            receive(map_buffer(address, bytes, read_only, name), bytes);
            fputs("ok\n", replies);
        } else if (sscanf(line, "launch %u %u %u %d %d %d %d %lu %1023s %4095[^\n]", &l.grid.x, &l.grid.y, &l.grid.z,
                          &l.threads, &l.shared_bytes, &l.cluster, &l.sm, &bytes, name, path) == 10) {
            receive(params, bytes);
            l.name = name, l.params = params;
            run_kernel(path);
            fputs("ok\n", replies);
        } else {
            fail("bad request: %s", line);
        }
        fflush(nullptr);
    }
}
