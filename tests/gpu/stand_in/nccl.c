// NCCL. Collectives move nothing, and those of the first GPU are counted.
#include "stand_in.h"

typedef struct {
  char bytes[128];
} UniqueId;

static int ranks;

int ncclGetVersion(int *version) { return *version = 23007, 0; }
int ncclCommCount(void *, int *found) { return *found = ranks, 0; }
int ncclCommGetAsyncError(void *, int *error) { return *error = 0, 0; }
const char *ncclGetErrorString(int) { return "an error of the stand-in"; }
const char *ncclGetLastError(void *) { return "none"; }

int ncclCommInitRankConfig(void **group, int size, UniqueId, int, void *) {
  *group = stand_in_handle(), ranks = size;
  return 0;
}

#define COLLECTIVE(name, is_gather)                             \
  int name() {                                                  \
    count(COLLECTIVES, stand_in_current_gpu() == 0);            \
    count(GATHERS, stand_in_current_gpu() == 0 && (is_gather)); \
    return 0;                                                   \
  }
COLLECTIVE(ncclAllGather, 1)
COLLECTIVE(ncclAllReduce, 0)
COLLECTIVE(ncclReduceScatter, 0)
COLLECTIVE(ncclReduce, 0)
COLLECTIVE(ncclBroadcast, 0)
COLLECTIVE(ncclBcast, 0)
