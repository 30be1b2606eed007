// cuDNN. Its graph API finds one engine, which needs no workspace, for any convolution or attention.
#include <cudnn.h>
#include <stdio.h>

#include "stand_in.h"

#define SUCCESS CUDNN_STATUS_SUCCESS

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return 13000; }
size_t cudnnGetMaxDeviceVersion(void) { return 1200; }
const char *cudnnGetErrorString(cudnnStatus_t) { return "an error of the stand-in"; }
void cudnnGetLastErrorString(char *text, size_t length) { snprintf(text, length, "none"); }
cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) { return *handle = stand_in_handle(), SUCCESS; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *value) {
  *value = (int[]){CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[part];
  return SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                           cudnnBackendDescriptor_t *descriptor) {
  return *descriptor = stand_in_handle(), SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *found, void *values) {
  int64_t entries = 1;
  void *value = room ? values : 0;
  if (type == CUDNN_TYPE_CHAR) {
    entries = sizeof "{}";
    if (value) snprintf(value, room, "{}");
  } else if (type == CUDNN_TYPE_INT64) {
    if (value) *(int64_t *)value = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  } else if (type == CUDNN_TYPE_INT32) {
    if (value) *(int32_t *)value = 0;
  } else if (type == CUDNN_TYPE_BEHAVIOR_NOTE) {  // XLA takes no other engine for attention
    if (value) *(int *)value = CUDNN_BEHAVIOR_NOTE_SUPPORTS_CUDA_GRAPH_NATIVE_API;
  } else if (name != CUDNN_ATTR_ENGINEHEUR_RESULTS && name != CUDNN_ATTR_ENGINECFG_ENGINE) {
    entries = 0;
  }
  if (found) *found = entries;
  return SUCCESS;
}

// torch's batch norm allocates as many bytes as these answer.

#define NEEDS_NO_MEMORY { return *bytes = 0, SUCCESS; }
typedef cudnnTensorDescriptor_t Tensor;

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, Tensor, Tensor, Tensor, Tensor,
    cudnnActivationDescriptor_t, size_t *bytes) NEEDS_NO_MEMORY
cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, Tensor, Tensor, Tensor, Tensor, Tensor,
    Tensor, cudnnActivationDescriptor_t, size_t *bytes) NEEDS_NO_MEMORY
cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnActivationDescriptor_t, Tensor,
    size_t *bytes) NEEDS_NO_MEMORY
