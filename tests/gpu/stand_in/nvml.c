// NVIDIA's management library. It counts the GPUs, and knows nothing of their links.
#include "stand_in.h"

int nvmlDeviceGetCount_v2(int *gpus) { return *gpus = stand_in_gpus(), 0; }
const char *nvmlErrorString(int) { return "an error of the stand-in"; }

#define NOT_SUPPORTED(name) \
  int name() { return 3; }
NOT_SUPPORTED(nvmlDeviceGetHandleByPciBusId_v2)
NOT_SUPPORTED(nvmlDeviceGetHandleByIndex_v2)
NOT_SUPPORTED(nvmlDeviceGetGpuFabricInfoV)
NOT_SUPPORTED(nvmlDeviceGetNvLinkCapability)
NOT_SUPPORTED(nvmlSystemGetDriverVersion)
int nvmlInit(void) { return 0; }
