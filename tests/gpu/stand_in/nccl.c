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

static int counted(int counter, long amount) {
  return count(counter, stand_in_current_gpu() == 0 ? amount : 0), 0;
}

int ncclAllGather(const void *, void *, size_t values) {
  return counted(GATHERED, values), counted(COLLECTIVES, 1);
}

#define COLLECTIVE(name) \
  int name() { return counted(COLLECTIVES, 1); }
COLLECTIVE(ncclAllReduce)
COLLECTIVE(ncclReduceScatter)
COLLECTIVE(ncclReduce)
COLLECTIVE(ncclBroadcast)
COLLECTIVE(ncclBcast)
