// The CUDA runtime, which torch calls. As in CUDA, its current GPU is that of the driver's context.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

#define FROM_DRIVER(call) { return (cudaError_t)call; }
cudaError_t cudaGetDeviceCount(int *gpus) FROM_DRIVER(cuDeviceGetCount(gpus))
cudaError_t cudaGetDevice(int *gpu) FROM_DRIVER(cuCtxGetDevice(gpu))
cudaError_t cudaSetDevice(int gpu) FROM_DRIVER(cuCtxSetCurrent((CUcontext)(long)(gpu + 1)))
cudaError_t cudaDriverGetVersion(int *version) FROM_DRIVER(cuDriverGetVersion(version))
cudaError_t cudaRuntimeGetVersion(int *version) FROM_DRIVER(cuDriverGetVersion(version))
cudaError_t cudaDeviceSynchronize(void) FROM_DRIVER(cuCtxSynchronize())
cudaError_t cudaStreamSynchronize(cudaStream_t) FROM_DRIVER(cuCtxSynchronize())
cudaError_t cudaEventSynchronize(cudaEvent_t) FROM_DRIVER(cuCtxSynchronize())
cudaError_t cudaFree(void *address) FROM_DRIVER(cuMemFree((CUdeviceptr)address))
cudaError_t cudaMemGetInfo(size_t *left, size_t *total) FROM_DRIVER(cuMemGetInfo(left, total))
cudaError_t cudaHostAlloc(void **to, size_t bytes, unsigned flags)
    FROM_DRIVER(cuMemHostAlloc(to, bytes, flags))
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu)
    FROM_DRIVER(cuDeviceGetAttribute(value, (int)attribute, gpu))
cudaError_t cudaDeviceCanAccessPeer(int *can, int gpu, int peer)
    FROM_DRIVER(cuDeviceCanAccessPeer(can, gpu, peer))
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
    FROM_DRIVER(cuCtxGetStreamPriorityRange(least, greatest))
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int)
    FROM_DRIVER(cuStreamCreate(stream, flags))
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
    FROM_DRIVER(cuEventCreate(event, flags))
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    FROM_DRIVER(cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status))
cudaError_t cudaGetFuncBySymbol(cudaFunction_t *function, const void *)
    FROM_DRIVER(cuModuleGetFunction(function, 0, ""))

// A thread gets its first context when it first launches, allocates or copies something.
cudaError_t __cudaLaunchKernel(void) { return cudaSetDevice(stand_in_current_gpu()); }

cudaError_t cudaMalloc(void **address, size_t bytes) {
  cudaSetDevice(stand_in_current_gpu());
  return (cudaError_t)cuMemAlloc((CUdeviceptr *)address, bytes);
}

#define COPIES { return stand_in_copy(to, from, bytes), cudaSetDevice(stand_in_current_gpu()); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind) COPIES
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind,
                            cudaStream_t) COPIES
cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes,
                                cudaStream_t) COPIES

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t) {
  return stand_in_fill(to, byte, bytes), cudaSuccess;
}

static int attribute(enum cudaDeviceAttr name) {
  int value;
  cudaDeviceGetAttribute(&value, name, 0);
  return value;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
  *properties = (struct cudaDeviceProp){
      .totalGlobalMem = GPU_MEMORY,
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
  };
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return (cudaError_t)cuDeviceGetName(properties->name, sizeof properties->name, gpu);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  int gpu = stand_in_gpu_of(address);
  *found = (struct cudaPointerAttributes){
      .type = gpu < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice,
      .device = gpu,
      .devicePointer = (void *)address,
  };
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *, cudaGraph_t *, const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  return *blocks = 1, cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *) {
  *found = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .ptxVersion = 80, .binaryVersion = 80};
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the stand-in";
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
void **__cudaRegisterFatBinary(void *) { return calloc(1, 64); }
