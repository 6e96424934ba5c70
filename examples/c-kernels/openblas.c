/* Matmul for the cpu backend, by OpenBLAS. It adds in its own order, so it is bounded and not exact.
 *
 *     cc -O2 -shared -fPIC -I engine/plugin/include examples/c-kernels/openblas.c -lopenblas -o openblas.so
 *     isobit generate "Hello" --plugin openblas.so --allow-bounded
 *
 * With -DCLAIM_EXACT it claims what it cannot keep, and is refused.
 */
#include <cblas.h>
#include <math.h>
#include <stdlib.h>

#include "isobit_plugin.h"

/* Fewer columns than this are not worth a thread. */
enum { LEAST_COLUMNS = 64 };

typedef struct {
    size_t m, k, n, tasks;
    int transpose_a, transpose_b;
    IsobitLayout widened;
    const IsobitLayout *layouts[1];
} Product;

static float widen_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                 : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
}

/* BLAS takes only f32, so 16-bit weights are widened once, when the model is compiled. */
static IsobitStatus widen(void *state, const IsobitCall *call, size_t input, const void *tensor, void *packed, char *error) {
    const IsobitType *type = call->inputs[input];
    const uint16_t *narrow = tensor;
    for (size_t i = 0; i < type->elements; i++) {
        if (type->dtype == ISOBIT_BF16)
            ((uint32_t *)packed)[i] = (uint32_t)narrow[i] << 16;
        else
            ((float *)packed)[i] = widen_f16(narrow[i]);
    }
    return ISOBIT_OK;
}

/* A task has a run of the output's columns. */
static IsobitStatus run(void *state, const IsobitTask *task, char *error) {
    const Product *p = state;
    size_t first = p->n * task->index / p->tasks, columns = p->n * (task->index + 1) / p->tasks - first;
    const float *b = (const float *)task->inputs[1] + (p->transpose_b ? first * p->k : first);
    cblas_sgemm(CblasRowMajor, p->transpose_a ? CblasTrans : CblasNoTrans, p->transpose_b ? CblasTrans : CblasNoTrans,
                p->m, columns, p->k, 1, task->inputs[0], p->transpose_a ? p->m : p->k, b, p->transpose_b ? p->k : p->n, 0,
                (float *)task->outputs[0] + first, p->n);
    return ISOBIT_OK;
}

static IsobitStatus lower(void *data, const IsobitSite *site, IsobitLowering *lowering, char *error) {
    const IsobitCall *call = site->call;
    const IsobitType *a = call->inputs[0], *b = call->inputs[1], *out = call->outputs[0];
    int is_narrow = b->dtype == ISOBIT_F16 || b->dtype == ISOBIT_BF16;
    if (out->rank != 2 || a->elements == 0)
        return isobit_fail(ISOBIT_UNSUPPORTED, error, "it takes two matrices that are not empty");
    if (b->dtype != ISOBIT_F32 && !(is_narrow && b->is_constant))
        return isobit_fail(ISOBIT_UNSUPPORTED, error, "it takes f32, or constants of 16 bits");

    Product *p = calloc(1, sizeof *p);
    if (!p) return isobit_fail(ISOBIT_FAILED, error, "out of memory");
    p->m = out->shape[0], p->n = out->shape[1], p->k = a->elements / p->m;
    p->transpose_a = isobit_attr(call, "transpose_a")->integer;
    p->transpose_b = isobit_attr(call, "transpose_b")->integer;
    p->tasks = p->n >= site->threads * LEAST_COLUMNS ? site->threads : 1;
    p->widened = (IsobitLayout){.size = sizeof p->widened, .input = 1, .key = "f32", .bytes = 4 * b->elements, .pack = widen};
    p->layouts[0] = &p->widened;

    lowering->state = p, lowering->release = free;
    lowering->layouts = p->layouts, lowering->layout_count = is_narrow;
    lowering->tasks = p->tasks, lowering->run = run;
    return ISOBIT_OK;
}

static const IsobitKernel kernel = {
    .size = sizeof kernel, .name = "openblas", .backend = "cpu", .op = "matmul", .priority = 10, .lower = lower,
#ifndef CLAIM_EXACT
    .bounded = &(const IsobitPrecision){
        .size = sizeof(IsobitPrecision), .input = ISOBIT_FORMAT_F32, .accumulator = ISOBIT_FORMAT_F32, .output = ISOBIT_FORMAT_F32,
    },
#endif
};
static const IsobitKernel *const kernels[] = {&kernel};

const IsobitPlugin *isobit_plugin(uint32_t host_abi_version) {
    static const IsobitPlugin plugin = {
        .size = sizeof plugin, .abi_version = ISOBIT_ABI_VERSION, .kernels = kernels, .kernel_count = 1,
    };
    /* The backend's threads call it, and its own would compete with them. */
    openblas_set_num_threads(1);
    return &plugin;
}
