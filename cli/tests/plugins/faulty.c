/* Two kernels for cpu: a sound `abs`, and a `neg` with whatever fault the macros give it. */
#include <stdlib.h>
#include <unistd.h>

#include "isobit_plugin.h"

#ifndef ON_RUN
#define ON_RUN
#endif
#ifndef ON_LOWER
#define ON_LOWER
#endif
#ifndef ON_LOAD
#define ON_LOAD
#endif

static IsobitStatus run(void *is_neg, const IsobitTask *task, char *error) {
    const uint32_t *x = task->inputs[0];
    uint32_t *y = task->outputs[0];
    size_t n = task->call->outputs[0]->elements;
    for (size_t i = 0; i < n; i++) y[i] = is_neg ? x[i] ^ 0x80000000u : x[i] & 0x7fffffffu;
    if (is_neg) {
        ON_RUN;
    }
    return ISOBIT_OK;
}

static IsobitStatus pack_nothing(void *state, const IsobitCall *call, size_t input, const void *tensor, void *packed, char *error) {
    return ISOBIT_OK;
}

static IsobitStatus lower(void *is_neg, const IsobitSite *site, IsobitLowering *lowering, char *error) {
    size_t n = site->call->outputs[0]->elements;
    if (site->call->inputs[0]->dtype != ISOBIT_F32) return isobit_fail(ISOBIT_UNSUPPORTED, error, "not f32");
    lowering->state = is_neg, lowering->tasks = 1, lowering->run = run;
    if (is_neg) {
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
