/* Two kernels for cpu: a sound `abs`, and a `neg` with whatever fault the macros give it. */
#include <fenv.h>
#include <stdlib.h>
#include <unistd.h>

#include "isobit_plugin.h"

#ifndef ON_RUN
#define ON_RUN
#endif
#ifndef ON_PACK
#define ON_PACK
#endif
#ifndef ON_LOWER
#define ON_LOWER
#endif
#ifndef ON_LOAD
#define ON_LOAD
#endif

/* What a fault may keep for a node, and for all of them. */
typedef struct { size_t calls, threads, n; } Node;
static size_t shared[256], lowered;

static IsobitStatus run(void *is_neg, const IsobitTask *task, char *error) {
    const uint32_t *x = task->inputs[0];
    uint32_t *y = task->outputs[0];
    size_t n = task->call->outputs[0]->elements;
    for (size_t i = 0; i < n; i++) y[i] = is_neg ? x[i] ^ 0x80000000u : x[i] & 0x7fffffffu;
    if (is_neg) {
        Node *node = is_neg;
        ON_RUN;
    }
    return ISOBIT_OK;
}

static IsobitStatus pack_nothing(void *state, const IsobitCall *call, size_t input, const void *tensor, void *packed, char *error) {
    return ISOBIT_OK;
}

static IsobitStatus pack_copy(void *state, const IsobitCall *call, size_t input, const void *tensor, void *packed, char *error) {
    size_t n = call->inputs[input]->elements;
    memcpy(packed, tensor, 4 * n);
    ON_PACK;
    return ISOBIT_OK;
}

/* Asks for a constant input as it is, with `spare` more bytes. The layout is never freed. */
static void ask_for_copy(const IsobitSite *site, IsobitLowering *lowering, size_t spare) {
    struct { IsobitLayout layout; const IsobitLayout *list; } *own = malloc(sizeof *own);
    own->layout = (IsobitLayout){sizeof own->layout, 0, "copy", site->call->inputs[0]->bytes + spare, pack_copy};
    own->list = &own->layout;
    lowering->layouts = &own->list, lowering->layout_count = site->call->inputs[0]->is_constant;
}

static IsobitStatus lower(void *is_neg, const IsobitSite *site, IsobitLowering *lowering, char *error) {
    size_t n = site->call->outputs[0]->elements;
    if (site->call->inputs[0]->dtype != ISOBIT_F32) return isobit_fail(ISOBIT_UNSUPPORTED, error, "not f32");
    lowering->state = is_neg, lowering->tasks = 1, lowering->run = run;
    if (is_neg) {
        Node *node = lowering->state = malloc(sizeof *node);
        *node = (Node){0, site->threads, n};
        lowering->release = free;
        ON_LOWER;
    }
    return ISOBIT_OK;
}

static IsobitKernel neg = {sizeof neg, "my-neg", "cpu", "neg", 10, NULL, &neg, lower};
static IsobitKernel absolute = {sizeof absolute, "my-abs", "cpu", "abs", 10, NULL, NULL, lower};
static const IsobitKernel *kernels[] = {&neg, &absolute};
static IsobitPlugin plugin = {sizeof plugin, ISOBIT_ABI_VERSION, kernels, 2};

const IsobitPlugin *isobit_plugin(uint32_t host_abi_version) {
    ON_LOAD;
    return &plugin;
}
