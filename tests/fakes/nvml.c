/* Stands in for libnvidia-ml.so.1, so that the real nvidia-ml-py runs with no GPU.
 *
 * Each call reads the file in $NVML_STATE. Its lines are
 *   gpu NAME TOTAL USED BUSY MEMORY_STATUS BUSY_STATUS STATUS
 *   process GPU PID BYTES
 * where a status is NVML's return code, and the last is that of every call on the device.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { FUNCTION_NOT_FOUND = 13, MOST = 16 };
typedef unsigned long long bytes;
typedef struct { char name[64]; bytes total, used; unsigned busy; int memory_status, busy_status, status; } Gpu;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Gpu gpu; unsigned gpus, processes; Process process[MOST]; } State;

/* A handle is its device's index plus one. */
static State state_of(uintptr_t handle) {
    State state = {0};
    FILE *file = fopen(getenv("NVML_STATE"), "r");
    char line[256];
    while (file && fgets(line, sizeof line, file)) {
        Gpu gpu;
        Process process = {0};
        unsigned index;
        if (sscanf(line, "gpu %63s %llu %llu %u %d %d %d", gpu.name, &gpu.total, &gpu.used, &gpu.busy,
                   &gpu.memory_status, &gpu.busy_status, &gpu.status) == 7 && ++state.gpus == handle)
            state.gpu = gpu;
        if (sscanf(line, "process %u %u %llu", &index, &process.pid, &process.used) == 3 && index + 1 == handle)
            state.process[state.processes++] = process;
    }
    if (file) fclose(file);
    return state;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }

const char *nvmlErrorString(int status) { return "Unknown Error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = state_of(0).gpus;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
    State state = state_of(*handle = index + 1);
    return index < state.gpus ? state.gpu.status : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *handle) {
    unsigned index;
    return sscanf(uuid, "MIG-%u", &index) == 1 ? nvmlDeviceGetHandleByIndex_v2(index, handle) : NOT_FOUND;
}

int nvmlDeviceGetName(uintptr_t handle, char *name, unsigned length) {
    Gpu gpu = state_of(handle).gpu;
    snprintf(name, length, "%s", gpu.name);
    return gpu.status;
}

int nvmlDeviceGetUUID(uintptr_t handle, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-c0de%u-0000", (unsigned)handle - 1);
    return state_of(handle).gpu.status;
}

int nvmlDeviceGetMemoryInfo(uintptr_t handle, bytes memory[3]) {
    Gpu gpu = state_of(handle).gpu;
    memory[0] = gpu.total, memory[1] = gpu.total - gpu.used, memory[2] = gpu.used;
    return gpu.status ? gpu.status : gpu.memory_status;
}

int nvmlDeviceGetUtilizationRates(uintptr_t handle, unsigned rates[2]) {
    Gpu gpu = state_of(handle).gpu;
    rates[0] = gpu.busy, rates[1] = 0;
    return gpu.status ? gpu.status : gpu.busy_status;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, Process *processes) {
    State state = state_of(handle);
    if (state.gpu.memory_status == NO_PERMISSION) return FUNCTION_NOT_FOUND; /* as an old driver lacks it */
    unsigned room = *count;
    *count = state.processes;
    if (state.gpu.status || room < state.processes) return state.gpu.status ? state.gpu.status : INSUFFICIENT_SIZE;
    if (processes) memcpy(processes, state.process, state.processes * sizeof(Process));
    return OK;
}
