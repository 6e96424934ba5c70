/* A backend whose steps finish later, on another thread. It negates f32, has a meter, and aborts if the host closes it
 * with anything outstanding. Its handles are scrambled, so the host cannot dereference them. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "isobit_plugin.h"

typedef struct { _Atomic int outstanding; int fails; } Device;
typedef struct { Device *device; const uint32_t *x; uint32_t *y; size_t n; const IsobitRun *run; } Step;

static void *flip(const void *handle) { return (void *)~(uintptr_t)handle; }
static char *at(const IsobitBinding *binding) { return (char *)flip(binding->buffer) + binding->offset; }

static IsobitStatus allocate(void *device, size_t bytes, uint32_t usage, void **buffer, char *error) {
    ((Device *)device)->outstanding++;
    *buffer = flip(calloc(bytes + 1, 1));
    return ISOBIT_OK;
}

static void give_back(void *device, void *handle) { ((Device *)device)->outstanding--, free(flip(handle)); }

static IsobitStatus put(void *device, void *buffer, size_t offset, const void *from, size_t bytes, char *error) {
    memcpy((char *)flip(buffer) + offset, from, bytes);
    return ISOBIT_OK;
}

static IsobitStatus get(void *device, void *buffer, size_t offset, void *to, size_t bytes, char *error) {
    memcpy(to, (char *)flip(buffer) + offset, bytes);
    return ISOBIT_OK;
}

static IsobitStatus link_step(void *device, const IsobitLaunch *const *launches, size_t count, void **handle, char *error) {
    if (count != 1) return isobit_fail(ISOBIT_UNSUPPORTED, error, "a step is one launch");
    Step *step = malloc(sizeof *step);
    *step = (Step){device, (void *)at(launches[0]->inputs[0]), (void *)at(launches[0]->outputs[0]), launches[0]->outputs[0]->bytes / 4};
    ((Device *)device)->outstanding++;
    *handle = flip(step);
    return ISOBIT_OK;
}

static void *work(void *state) {
    Step *step = state;
    usleep(500);
    for (size_t i = 0; i < step->n; i++) step->y[i] = step->x[i] ^ 0x80000000u;
    if (step->run->nanoseconds) step->run->nanoseconds[0] = 123000;
    step->run->done(step->run->context, step->device->fails ? ISOBIT_FAILED : ISOBIT_OK, "the fan has stopped");
    return NULL;
}

static IsobitStatus submit(void *device, void *handle, const IsobitRun *run, char *error) {
    pthread_t thread;
    ((Step *)flip(handle))->run = run;
    return pthread_create(&thread, NULL, work, flip(handle)) || pthread_detach(thread) ? ISOBIT_FAILED : ISOBIT_OK;
}

/* 7 W. */
static IsobitStatus read_meter(void *device, uint64_t *microjoules, char *error) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *microjoules = 7 * (now.tv_sec * 1000000ull + now.tv_nsec / 1000);
    return ISOBIT_OK;
}

static void close_device(void *device) {
    if (((Device *)device)->outstanding) abort();
    free(device);
}

static IsobitStatus open_device(void *data, const char *const *options, IsobitDevice *out, char *error) {
    static const IsobitMeter meter = {sizeof meter, "card", 0, 0, read_meter};
    if (options[0] && strcmp(options[0], "fan")) return isobit_fail(ISOBIT_INVALID, error, "its only option is `fan`");
    if (options[0] && !strcmp(options[1], "absent")) return isobit_fail(ISOBIT_UNAVAILABLE, error, "no such card");
    Device *device = calloc(1, sizeof *device);
    device->fails = options[0] && !strcmp(options[1], "off");
    *out = (IsobitDevice){out->size, device, "a card\nwith a fan", 0, &meter, close_device, allocate, give_back, put, get, link_step, give_back, submit};
    return ISOBIT_OK;
}

static void devices(void *data, IsobitAddOptions add, void *list) {
    add(list, (const char *[]){"fan", "on", NULL});
    add(list, (const char *[]){"fan", "absent", NULL});
}

static void release(void *device) { ((Device *)device)->outstanding--; }

static IsobitStatus lower(void *data, const IsobitSite *site, IsobitLowering *lowering, char *error) {
    if (site->call->inputs[0]->dtype != ISOBIT_F32) return isobit_fail(ISOBIT_UNSUPPORTED, error, "not f32");
    ((Device *)site->device)->outstanding++;
    lowering->state = site->device, lowering->release = release;
    return ISOBIT_OK;
}

#ifndef NAME
#define NAME "later"
#endif

const IsobitPlugin *isobit_plugin(uint32_t host_abi_version) {
    static const IsobitKernel kernel = {sizeof kernel, "neg", NAME, "neg", 0, NULL, NULL, lower}, *kernels[] = {&kernel};
    static const IsobitBackend backend = {sizeof backend, NAME, NULL, open_device, devices}, *backends[] = {&backend};
    static const IsobitPlugin plugin = {sizeof plugin, ISOBIT_ABI_VERSION, kernels, 1, backends, 1};
    return &plugin;
}
