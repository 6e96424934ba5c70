/* An exact matmul for the cpu backend: the reference's bits, at any thread count.
 *
 *     cc -O3 -march=native -ffp-contract=off -shared -fPIC -I engine/plugin/include examples/c-kernels/matmul.c -lm -o matmul.so
 *     isobit conform --plugin matmul.so --backend cpu --kernel cpu/my-matmul
 *
 * Rule 3 (dot product) fixes the order of one output's sum: chunks of 128 products, each an ascending run of fma from
 * zero, and the chunks added in ascending order. It leaves everything else free. So vector lanes and tasks divide the
 * outputs, and never a sum.
 */
#include <math.h>
#include <stdlib.h>

#include "isobit_plugin.h"

/* CHUNK is the contract's. A task has a PANEL of the output's columns. */
enum { CHUNK = 128, PANEL = 64 };

typedef struct {
    size_t m, k, n;
    /* The distances between neighbouring elements, which say whether an operand is transposed. */
    size_t a_row, a_inner, b_inner, b_column;
    uint32_t b_dtype;
} Product;

static float load_b(const Product *p, const void *b, size_t index) {
    if (p->b_dtype == ISOBIT_F32) return ((const float *)b)[index];
    uint32_t bits = (uint32_t)((const uint16_t *)b)[index] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static IsobitStatus run(void *state, const IsobitTask *task, char *error) {
    const Product *p = state;
    const float *a = task->inputs[0];
    size_t first = task->index * PANEL, columns = smaller(PANEL, p->n - first);
    float *out = (float *)task->outputs[0] + first;
    float(*panel)[PANEL] = task->scratch;

    /* A total starts at +0, so even a sum of nothing but -0 is +0. */
    for (size_t i = 0; i < p->m; i++)
        for (size_t j = 0; j < columns; j++) out[i * p->n + j] = 0;

    for (size_t start = 0; start < p->k; start += CHUNK) {
        /* One chunk of the panel is packed as f32, once for all rows. Columns past the last are zeros, and not read. */
        size_t depth = smaller(CHUNK, p->k - start);
        for (size_t j = 0; j < PANEL; j++)
            for (size_t l = 0; l < depth; l++)
                panel[l][j] = j < columns ? load_b(p, task->inputs[1], (start + l) * p->b_inner + (first + j) * p->b_column) : 0;

        for (size_t i = 0; i < p->m; i++) {
            float chunk[PANEL] = {0};
            for (size_t l = 0; l < depth; l++) {
                float x = a[i * p->a_row + (start + l) * p->a_inner];
                for (size_t j = 0; j < PANEL; j++) chunk[j] = fmaf(x, panel[l][j], chunk[j]);
            }
            for (size_t j = 0; j < columns; j++) out[i * p->n + j] += chunk[j];
        }
    }
    return ISOBIT_OK;
}

static IsobitStatus lower(void *data, const IsobitSite *site, IsobitLowering *lowering, char *error) {
    const IsobitCall *call = site->call;
    const IsobitType *a = call->inputs[0], *b = call->inputs[1], *out = call->outputs[0];
    if (out->rank != 2) return isobit_fail(ISOBIT_UNSUPPORTED, error, "it takes no batches");
    if (b->dtype != ISOBIT_F32 && b->dtype != ISOBIT_BF16)
        return isobit_fail(ISOBIT_UNSUPPORTED, error, "it takes only f32 and bf16");

    Product *p = malloc(sizeof *p);
    if (!p) return isobit_fail(ISOBIT_FAILED, error, "out of memory");
    int transpose_a = isobit_attr(call, "transpose_a")->integer, transpose_b = isobit_attr(call, "transpose_b")->integer;
    size_t m = out->shape[0], k = a->shape[transpose_a ? 0 : 1], n = out->shape[1];
    *p = (Product){
        .m = m, .k = k, .n = n,
        .a_row = transpose_a ? 1 : k, .a_inner = transpose_a ? m : 1,
        .b_inner = transpose_b ? 1 : n, .b_column = transpose_b ? k : 1,
        .b_dtype = b->dtype,
    };
    lowering->state = p;
    lowering->release = free;
    lowering->scratch_bytes = sizeof(float[CHUNK][PANEL]);
    lowering->tasks = (n + PANEL - 1) / PANEL;
    lowering->run = run;
    return ISOBIT_OK;
}

static const IsobitKernel kernel = {
    .size = sizeof kernel, .name = "my-matmul", .backend = "cpu", .op = "matmul", .priority = 10, .lower = lower,
};
static const IsobitKernel *const kernels[] = {&kernel};

const IsobitPlugin *isobit_plugin(uint32_t host_abi_version) {
    static const IsobitPlugin plugin = {
        .size = sizeof plugin, .abi_version = ISOBIT_ABI_VERSION, .kernels = kernels, .kernel_count = 1,
    };
    return &plugin;
}
