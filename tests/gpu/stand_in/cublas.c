// cuBLAS and cuBLASLt. They hand out handles, and find one algorithm for any product.
#include <string.h>

#include "stand_in.h"

#define CREATES(name) \
  int name(void **handle) { return *handle = stand_in_handle(), 0; }
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate)

int cublasGetVersion_v2(void *, int *version) { return *version = 130101, 0; }

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                   void *algorithms, int *found) {
  memset(algorithms, 0, 96);  // one cublasLtMatmulHeuristicResult_t
  return *found = 1, 0;
}
