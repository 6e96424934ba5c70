/* An exact ReLU for the cpu backend. */
#include "isobit_plugin.h"

enum { PER_TASK = 16384 };

/* Threads call this once for each task. */
static IsobitStatus run(void *state, const IsobitTask *task, char *error) {
    const float *x = task->inputs[0];
    float *y = task->outputs[0];
    size_t count = task->call->outputs[0]->elements, start = task->index * PER_TASK;
    for (size_t i = start; i < count && i < start + PER_TASK; i++)
        y[i] = x[i] <= 0 ? 0 : x[i];
    return ISOBIT_OK;
}

/* The compiler calls this once for each relu in a graph. */
static IsobitStatus lower(void *data, const IsobitSite *site, IsobitLowering *lowering, char *error) {
    const IsobitType *x = site->call->inputs[0];
    if (x->dtype != ISOBIT_F32) return isobit_fail(ISOBIT_UNSUPPORTED, error, "it takes only f32");
    lowering->tasks = (x->elements + PER_TASK - 1) / PER_TASK;
    lowering->run = run;
    return ISOBIT_OK;
}

static const IsobitKernel kernel = {
    .size = sizeof kernel, .name = "my-relu", .backend = "cpu", .op = "relu", .priority = 10, .lower = lower,
};
static const IsobitKernel *const kernels[] = {&kernel};

const IsobitPlugin *isobit_plugin(uint32_t host_abi_version) {
    static const IsobitPlugin plugin = {
        .size = sizeof plugin, .abi_version = ISOBIT_ABI_VERSION, .kernels = kernels, .kernel_count = 1,
    };
    return &plugin;
}
