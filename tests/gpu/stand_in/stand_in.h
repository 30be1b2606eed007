// What the stand-in libraries share. driver.c defines it.
#include <stddef.h>

#define GPU_MEMORY (16ULL << 30)

// Totals since the process began, in the order of `COUNTERS` in counters.py.
enum { PEER_COPIES, PEER_BYTES, HOST_READS, DEVICE_SYNCS, COLLECTIVES, GATHERED, COUNTERS };
extern long stand_in_counts[COUNTERS];
static inline void count(int counter, long amount) {
  __sync_add_and_fetch(stand_in_counts + counter, amount);
}

int stand_in_gpus(void);
int stand_in_current_gpu(void);
// The GPU that holds this address, or -1 for the host.
int stand_in_gpu_of(const void *address);
// A pointer that is not null and was not given before. Nothing may read through it.
void *stand_in_handle(void);
void stand_in_copy(void *to, const void *from, size_t bytes);
void stand_in_fill(void *to, int byte, size_t bytes);
