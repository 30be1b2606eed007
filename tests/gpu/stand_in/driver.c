// The CUDA driver. Memory is the host's, copies are real, and kernels do nothing.
#define _GNU_SOURCE
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "stand_in.h"

#define MAX_GPUS 16
#define MAX_BLOCKS 65536
#define GRANULARITY (2 << 20)
// Larger copies and fills are skipped, so that most of a GPU's memory never takes up the host's.
#define LARGEST_WRITE (1 << 24)

typedef struct {
  char *start;
  size_t bytes;
  int gpu;
} Block;

long stand_in_counts[COUNTERS];
static Block blocks[MAX_BLOCKS];
static int block_count;
static size_t used[MAX_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// A context is its GPU's number plus one. As in CUDA, each thread has a current one.
static __thread long context;

int stand_in_gpus(void) { return atoi(getenv("STAND_IN_GPUS")); }
int stand_in_current_gpu(void) { return context ? context - 1 : 0; }

void *stand_in_handle(void) {
  static long last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 16);
}

int stand_in_gpu_of(const void *address) {
  for (int i = block_count - 1; i >= 0; i--)
    if ((size_t)((char *)address - blocks[i].start) < blocks[i].bytes) return blocks[i].gpu;
  return -1;
}

void stand_in_copy(void *to, const void *from, size_t bytes) {
  int target = stand_in_gpu_of(to), source = stand_in_gpu_of(from);
  if (source >= 0 && target < 0) count(HOST_READS, 1);
  if (source >= 0 && target >= 0 && source != target) {
    count(PEER_COPIES, 1);
    count(PEER_BYTES, bytes);
  }
  if (bytes < LARGEST_WRITE) memmove(to, from, bytes);
}

void stand_in_fill(void *to, int byte, size_t bytes) {
  if (bytes < LARGEST_WRITE) memset(to, byte, bytes);
}

// Devices: each is an A100.

CUresult cuDriverGetVersion(int *version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *gpus) { return *gpus = stand_in_gpus(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *gpu, int ordinal) { return *gpu = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { return *bytes = GPU_MEMORY, CUDA_SUCCESS; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice, CUdevice) { return *can = 1, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
  snprintf(name, length, "NVIDIA A100 (stand-in)");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice gpu) {
  snprintf(id, length, "0000:%02x:00.0", gpu + 1);
  return CUDA_SUCCESS;
}

#define ATTRIBUTE(name) [CU_DEVICE_ATTRIBUTE_##name]
static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
    ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR) = 8,
    ATTRIBUTE(MULTIPROCESSOR_COUNT) = 108,
    ATTRIBUTE(WARP_SIZE) = 32,
    ATTRIBUTE(MAX_THREADS_PER_BLOCK) = 1024,
    ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR) = 2048,
    ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR) = 32,
    ATTRIBUTE(MAX_BLOCK_DIM_X) = 1024,
    ATTRIBUTE(MAX_BLOCK_DIM_Y) = 1024,
    ATTRIBUTE(MAX_BLOCK_DIM_Z) = 64,
    ATTRIBUTE(MAX_GRID_DIM_X) = 2147483647,
    ATTRIBUTE(MAX_GRID_DIM_Y) = 65535,
    ATTRIBUTE(MAX_GRID_DIM_Z) = 65535,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK) = 49152,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = 166912,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = 167936,
    ATTRIBUTE(MAX_REGISTERS_PER_BLOCK) = 65536,
    ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR) = 65536,
    ATTRIBUTE(TOTAL_CONSTANT_MEMORY) = 65536,
    ATTRIBUTE(L2_CACHE_SIZE) = 40 << 20,
    ATTRIBUTE(CLOCK_RATE) = 1410000,
    ATTRIBUTE(MEMORY_CLOCK_RATE) = 1215000,
    ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH) = 5120,
    ATTRIBUTE(UNIFIED_ADDRESSING) = 1,
    ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
};

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute < CU_DEVICE_ATTRIBUTE_MAX ? attributes[attribute] : 0;
  return CUDA_SUCCESS;
}

// Contexts, streams and events. All work is done by the time that its call returns.

CUresult cuCtxSetCurrent(CUcontext given) { return context = (long)given, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *found) { return *found = (CUcontext)context, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *gpu) { return *gpu = stand_in_current_gpu(), CUDA_SUCCESS; }
CUresult cuCtxSynchronize(void) { return count(DEVICE_SYNCS, 1), CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return count(DEVICE_SYNCS, 1), CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent *event, unsigned) { return *event = stand_in_handle(), CUDA_SUCCESS; }
CUresult cuLaunchHostFunc(CUstream, CUhostFn run, void *data) { return run(data), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice gpu) {
  *primary = (CUcontext)(long)(gpu + 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *is_active) {
  *flags = 0, *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0, *greatest = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned) {
  *stream = stand_in_handle();
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

// Memory. torch allocates it at once, and XLA creates it and then maps it.

static char *untouched_pages(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return mmap(0, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static int take(int gpu, size_t bytes) {
  if (__sync_add_and_fetch(used + gpu, bytes) <= GPU_MEMORY) return 1;
  __sync_sub_and_fetch(used + gpu, bytes);
  return 0;
}

static void add_block(Block block) {
  pthread_mutex_lock(&lock);
  if (block_count == MAX_BLOCKS) abort();
  blocks[block_count] = block;
  block_count++;
  pthread_mutex_unlock(&lock);
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
  *available = GPU_MEMORY - used[stand_in_current_gpu()], *total = GPU_MEMORY;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  if (!take(stand_in_current_gpu(), bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = (CUdeviceptr)untouched_pages(bytes);
  add_block((Block){(char *)*address, bytes, stand_in_current_gpu()});
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  for (Block *block = blocks; block < blocks + block_count; block++)
    if (address && block->start == (char *)address) {
      Block freed = *block;
      *block = (Block){0};
      __sync_sub_and_fetch(used + freed.gpu, freed.bytes);
      munmap(freed.start, freed.bytes + 1);
    }
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) {
  *address = untouched_pages(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *,
                                       CUmemAllocationGranularity_flags) {
  *bytes = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *where, unsigned long long) {
  if (!take(where->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  Block *unmapped = malloc(sizeof(Block));
  *unmapped = (Block){0, bytes, where->location.id};
  *handle = (CUmemGenericAllocationHandle)unmapped;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Block *unmapped = (Block *)handle;
  if (unmapped) __sync_sub_and_fetch(used + unmapped->gpu, unmapped->bytes), unmapped->bytes = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  size_t start = (size_t)untouched_pages(bytes + GRANULARITY);
  *address = (start + GRANULARITY - 1) / GRANULARITY * GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  add_block((Block){(char *)address, bytes, ((Block *)handle)->gpu});
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  int gpu = stand_in_gpu_of((void *)address);
  if (gpu < 0) return CUDA_ERROR_INVALID_VALUE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return cuDevicePrimaryCtxRetain(value, gpu);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return *(int *)value = CU_MEMORYTYPE_DEVICE, CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return *(int *)value = gpu, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

#define COPIES { return stand_in_copy((void *)to, (void *)from, bytes), CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) COPIES
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream) COPIES
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) COPIES
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream) COPIES

// XLA reads its results this way. They are zeros, and not whatever was in that memory before.
CUresult cuMemcpyDtoH(void *to, CUdeviceptr, size_t bytes) {
  return count(HOST_READS, 1), memset(to, 0, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream) {
  return cuMemcpyDtoH(to, from, bytes);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream) {
  return stand_in_fill((void *)to, byte, bytes), CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t words, CUstream) {
  for (size_t i = 0; i < words && 4 * words < LARGEST_WRITE; i++) ((unsigned *)to)[i] = word;
  return CUDA_SUCCESS;
}

// Kernels are loaded, and never run.

CUresult cuModuleLoadData(CUmodule *module, const void *) {
  *module = stand_in_handle();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned options,
                            CUjit_option *names, void **values) {
  for (unsigned i = 0; i < options; i++)
    if (names[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
        names[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      values[i] = 0;
  return cuModuleLoadData(module, image);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *) {
  *function = stand_in_handle();
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule, const char *) {
  if (bytes) *bytes = 1 << 16;
  *address = (CUdeviceptr)untouched_pages(LARGEST_WRITE);  // a constant's true size is not known
  add_block((Block){(char *)*address, LARGEST_WRITE, stand_in_current_gpu()});
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute, CUfunction) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "STAND_IN_ERROR";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }
