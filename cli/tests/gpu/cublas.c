// A stand-in for cuBLAS, on the emulated driver. Its GEMM is the column-major one of the BLAS:
// C = alpha op(A) op(B) + beta C, where op(A) is m by k, op(B) is k by n, and C is not read if beta is 0.
// CUBLAS_FAULT makes it wrong in one way.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int cuMemcpyDtoHAsync_v2(void *to, const float *from, size_t bytes, void *stream);
int cuMemcpyHtoDAsync_v2(float *to, const void *from, size_t bytes, void *stream);
int cuStreamSynchronize(void *stream);

enum { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, EXECUTION_FAILED = 13 };
enum { OP_N = 0, TF32_TENSOR_OP_MATH = 3 };

typedef struct {
    void *stream;
    int mode;
} Handle;

static int has_fault(const char *name) {
    const char *fault = getenv("CUBLAS_FAULT");
    return fault && !strcmp(fault, name);
}

int cublasCreate_v2(Handle **handle) {
    *handle = calloc(1, sizeof(Handle));
    return has_fault("start") ? NOT_INITIALIZED : SUCCESS;
}

int cublasGetVersion_v2(Handle *handle, int *version) {
    *version = 1;
    return handle ? SUCCESS : NOT_INITIALIZED;
}

int cublasSetStream_v2(Handle *handle, void *stream) {
    handle->stream = stream;
    return SUCCESS;
}

int cublasSetMathMode(Handle *handle, int mode) {
    handle->mode = mode;
    return SUCCESS;
}

// Rounds to 10 bits of mantissa.
static float to_tf32(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    bits = (bits + 0x1000) & ~0x1fffu;
    memcpy(&value, &bits, 4);
    return value;
}

// The emulator refuses a read past an allocation, and its error ends the test.
static float *download(Handle *handle, const float *matrix, size_t count) {
    float *values = malloc(4 * count + 1);
    if (cuMemcpyDtoHAsync_v2(values, matrix, 4 * count, handle->stream) || cuStreamSynchronize(handle->stream)) abort();
    return values;
}

static int at_least_1(int size) { return size > 1 ? size : 1; }

int cublasSgemm_v2(Handle *handle, int transa, int transb, int m, int n, int k, const float *alpha, const float *A,
                   int lda, const float *B, int ldb, const float *beta, float *C, int ldc) {
    if (lda < at_least_1(transa == OP_N ? m : k) || ldb < at_least_1(transb == OP_N ? k : n) || ldc < at_least_1(m))
        return INVALID_VALUE;
    if (has_fault("error")) return EXECUTION_FAILED;
    if (has_fault("idle")) return SUCCESS;
    if (has_fault("transposed")) transa = !transa;
    int is_swapped = has_fault("swapped");
    int is_tf32 = handle->mode == TF32_TENSOR_OP_MATH || has_fault("tf32");

    float *a = download(handle, is_swapped ? B : A, k ? (size_t)lda * (transa == OP_N ? k : m) : 0);
    float *b = download(handle, is_swapped ? A : B, k ? (size_t)ldb * (transb == OP_N ? n : k) : 0);
    float *c = download(handle, C, (size_t)ldc * n);
    for (int j = 0; j < n; j++) {
        for (int i = 0; i < m; i++) {
            // One chain of additions is the least accurate order that a real kernel would take.
            float sum = 0;
            for (int l = 0; l < k; l++) {
                float x = transa == OP_N ? a[i + l * lda] : a[l + i * lda];
                float y = transb == OP_N ? b[l + j * ldb] : b[j + l * ldb];
                sum += is_tf32 ? to_tf32(x) * to_tf32(y) : x * y;
            }
            c[i + j * ldc] = *alpha * sum + (*beta == 0 ? 0 : *beta * c[i + j * ldc]);
        }
    }
    if (has_fault("last")) c[(size_t)ldc * n - 1] += 0.5f;
    int failed = cuMemcpyHtoDAsync_v2(C, c, 4 * (size_t)ldc * n, handle->stream) || cuStreamSynchronize(handle->stream);
    free(a);
    free(b);
    free(c);
    return failed ? EXECUTION_FAILED : SUCCESS;
}
