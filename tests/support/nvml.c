/* A stand-in for NVIDIA's libnvidia-ml.so.1. nvml.py describes a machine to it in environment variables. */

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, MIG_PLACES = 7 };

/* A handle is a number: 100 for GPU 0, 200 for GPU 1, and 201 for the first MIG instance of GPU 1. */
typedef uintptr_t Handle;

/* The value of STAND_IN_NVML_<handle>_<key>. The driver's own values are under handle 0. */
static const char *text(Handle handle, const char *key) {
    char name[64];
    snprintf(name, sizeof name, "STAND_IN_NVML_%lu_%s", (unsigned long)handle, key);
    const char *value = getenv(name);
    return value ? value : "";
}

static int number(Handle handle, const char *key) { return atoi(text(handle, key)); }

static int copy(Handle handle, const char *key, char *buffer, unsigned size) {
    snprintf(buffer, size, "%s", text(handle, key));
    return *buffer ? number(handle, "QUERY_ERROR") : NOT_SUPPORTED;
}

int nvmlInitWithFlags(unsigned flags) {
    while (!strcmp(text(0, "INIT"), "hang")) pause();
    if (!strcmp(text(0, "INIT"), "crash")) raise(SIGKILL);
    return number(0, "INIT");
}

int nvmlSystemGetDriverVersion(char *buffer, unsigned size) { return copy(0, "VERSION", buffer, size); }

int nvmlSystemGetCudaDriverVersion(int *version) {
    *version = number(0, "CUDA");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number(0, "COUNT");
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    *handle = 100 * (index + 1);
    return number(*handle, "HANDLE_ERROR");
}

int nvmlDeviceGetUUID(Handle handle, char *buffer, unsigned size) { return copy(handle, "UUID", buffer, size); }

int nvmlDeviceGetName(Handle handle, char *buffer, unsigned size) { return copy(handle, "NAME", buffer, size); }

int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    return sscanf(text(handle, "CAPABILITY"), "%d.%d", major, minor) == 2 ? number(handle, "QUERY_ERROR") : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, void *processes) {
    *count = number(handle, "BUSY");
    if (number(handle, "QUERY_ERROR")) return number(handle, "QUERY_ERROR");
    return *count && !processes ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    *current = *pending = number(handle, "MIG");
    return *current ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned *count) {
    *count = MIG_PLACES;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned place, Handle *instance) {
    *instance = handle + place + 1;
    return *text(*instance, "UUID") ? SUCCESS : NOT_FOUND;
}
