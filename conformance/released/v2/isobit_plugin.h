/* The C ABI of isobit's plug-ins, for C99 and C++.
 *
 * A plug-in is a shared library that defines isobit_plugin(). It adds kernels to the cpu, cuda or wgpu backend, or
 * brings backends of its own. It is native code, runs with the user's rights, and is never unloaded.
 *
 * - Every struct begins with its size, which whoever allocates it sets to its sizeof. Later versions only add fields
 *   at the end. Lists hold pointers, so that their items can grow.
 * - A field that you do not use is 0 or NULL. Structs that the host gives you to fill start so.
 * - Text is UTF-8 and ends in a zero byte. Names are letters, digits, '-' and '_'.
 * - What the host passes lasts only for that call, unless its comment says otherwise. The side that allocates frees.
 * - Any function may be called from any thread, and several at once. None may throw or unwind.
 * - Calls come in the standard floating-point mode. The host restores it after each, and one that left it changed fails.
 */
#ifndef ISOBIT_PLUGIN_H
#define ISOBIT_PLUGIN_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A host loads plug-ins of its own version and of every earlier one. A version fixes the ops, their attributes, the set of
 * primitives and every number below: a plug-in is never offered anything from a later version. */
#define ISOBIT_ABI_VERSION 1

/* ---- Errors ---- */

/* A function that does not return ISOBIT_OK writes why into `error`, which has this many bytes. */
#define ISOBIT_ERROR_SIZE 1024

typedef int32_t IsobitStatus;
enum {
    ISOBIT_OK = 0,
    ISOBIT_UNSUPPORTED = 1, /* From `lower`, this declines the node, which goes to the next kernel. */
    ISOBIT_UNAVAILABLE = 2, /* This machine has no such device. */
    ISOBIT_INVALID = 3,     /* An option is wrong. */
    ISOBIT_FAILED = 4
};

static inline IsobitStatus isobit_fail(IsobitStatus status, char *error, const char *message) {
    snprintf(error, ISOBIT_ERROR_SIZE, "%s", message);
    return status;
}

/* ---- Calls: an op with its types and attributes ---- */

/* A bool is a byte, 0 or 1. The block types are GGUF's, and are only ever constants. Decline any that you do not know. */
enum {
    ISOBIT_F32 = 1, ISOBIT_F16 = 2, ISOBIT_BF16 = 3, ISOBIT_I32 = 4, ISOBIT_BOOL = 5,
    ISOBIT_Q8_0 = 6, ISOBIT_Q4_0 = 7, ISOBIT_Q4_1 = 8, ISOBIT_Q5_0 = 9, ISOBIT_Q4_K = 10, ISOBIT_Q5_K = 11, ISOBIT_Q6_K = 12,
    ISOBIT_Q5_1 = 13, ISOBIT_Q2_K = 14, ISOBIT_Q3_K = 15, ISOBIT_IQ4_NL = 16, ISOBIT_IQ4_XS = 17
};

/* Tensors are contiguous and row-major. An input may have no elements. */
typedef struct IsobitType {
    size_t size;
    uint32_t dtype;
    uint32_t is_constant; /* Whether a layout may be asked for. */
    const size_t *shape;
    size_t rank;
    size_t elements;
    size_t bytes;
} IsobitType;

enum { ISOBIT_ATTR_BOOL = 1, ISOBIT_ATTR_INT = 2, ISOBIT_ATTR_FLOAT = 3, ISOBIT_ATTR_INTS = 4, ISOBIT_ATTR_TEXT = 5 };

typedef struct IsobitAttr {
    size_t size;
    const char *name;
    uint32_t kind;
    float number;
    int64_t integer; /* A bool too. */
    const int64_t *integers;
    size_t integer_count;
    const char *text;
} IsobitAttr;

typedef struct IsobitCall {
    size_t size;
    const char *op;
    const IsobitType *const *inputs;
    size_t input_count;
    const IsobitType *const *outputs;
    size_t output_count;
    const IsobitAttr *const *attrs; /* With defaults filled in. */
    size_t attr_count;
    size_t in_place; /* This many leading inputs are the same memory as the outputs with their numbers. */
} IsobitCall;

/* The attribute with this name, or NULL. */
static inline const IsobitAttr *isobit_attr(const IsobitCall *call, const char *name) {
    for (size_t i = 0; i < call->attr_count; i++)
        if (strcmp(call->attrs[i]->name, name) == 0) return call->attrs[i];
    return NULL;
}

/* ---- Kernels: they describe launches, and do not run them ---- */

/* A node that is offered to a kernel. Its shapes are valid, and at least one output has elements. */
typedef struct IsobitSite {
    size_t size;
    const IsobitCall *call; /* If `lower` succeeds, this and all that it points to last until `release`. */
    void *device;   /* For your own backend, IsobitDevice.state. */
    size_t threads; /* For cpu. An exact kernel's results never depend on it. */
} IsobitSite;

/* Asks for a constant input in another form. That is made once, and bound in the input's place. */
typedef struct IsobitLayout {
    size_t size;
    size_t input;
    const char *key; /* Within a plug-in, layouts with equal keys pack alike, and share one copy. */
    size_t bytes;
    /* `packed` is zeroed, and both are aligned to 4. `state` and `call` are those of the lowering. */
    IsobitStatus (*pack)(void *state, const IsobitCall *call, size_t input, const void *tensor, void *packed, char *error);
} IsobitLayout;

/* One task of a launch on cpu. Memory is aligned to 64, unless it has no bytes, and nothing past it may be read.
 * Indices in it are in range, and a NaN may have any sign and payload. */
typedef struct IsobitTask {
    size_t size;
    size_t index;
    const IsobitCall *call;
    const void *const *inputs;
    void *const *outputs; /* Their contents are unknown, unless the op works in place. Tasks write separate parts. */
    void *scratch;        /* This thread's own, with unknown contents. */
} IsobitTask;

/* PTX for cuda, or WGSL for wgpu. Its operands are the inputs that are not changed in place, then the outputs, and
 * then the scratch memory if there is any.
 *
 * PTX takes a .u64 pointer for each, and last, if there are params, one `.align 4 .b8` array of them.
 * WGSL has, in group 0, the params as a uniform at binding 0, and the operands as storage from binding 1: inputs are
 * `read`, and the rest `read_write`. */
typedef struct IsobitCode {
    size_t size;
    const char *text;
    const char *entry;
    uint32_t groups[3];
    uint32_t threads[3]; /* In a block, for PTX. WGSL states its own. */
    const uint32_t *params;
    size_t param_count;
} IsobitCode;

/* What `lower` fills in. All that it points to lasts until `release`, which is called only if `lower` succeeded. */
typedef struct IsobitLowering {
    size_t size;
    void *state;
    void (*release)(void *state);
    size_t scratch_bytes; /* On cpu, for each thread. */
    const IsobitLayout *const *layouts;
    size_t layout_count;
    /* For cpu: threads call `run` once for each task, in any order. */
    size_t tasks;
    IsobitStatus (*run)(void *state, const IsobitTask *task, char *error);
    /* For cuda and wgpu. Your own backend needs only `state`. */
    const IsobitCode *code;
} IsobitLowering;

enum { ISOBIT_FORMAT_F32 = 1, ISOBIT_FORMAT_TF32 = 2, ISOBIT_FORMAT_F16 = 3, ISOBIT_FORMAT_BF16 = 4 };

/* What a bounded kernel rounds to. Its error bound follows from this. */
typedef struct IsobitPrecision {
    size_t size;
    uint32_t input;
    uint32_t accumulator;
    uint32_t output;
    uint32_t flushes; /* Whether subnormals may become zero. */
} IsobitPrecision;

typedef struct IsobitKernel {
    size_t size;
    const char *name;    /* Unique within the backend. */
    const char *backend; /* cpu, cuda, wgpu, or one of this plug-in's. */
    const char *op;
    int32_t priority;               /* The highest is offered a node first. Built-in kernels are below 10. */
    const IsobitPrecision *bounded; /* NULL claims the reference's bits. */
    void *data;
    IsobitStatus (*lower)(void *data, const IsobitSite *site, IsobitLowering *lowering, char *error);
} IsobitKernel;

/* ---- Backends ---- */

enum {
    ISOBIT_USAGE_INPUT = 1,       /* The host writes it before steps. */
    ISOBIT_USAGE_OUTPUT = 2,      /* The host reads it after steps. */
    ISOBIT_USAGE_CONSTANT = 3,    /* It is written once, before any step. */
    ISOBIT_USAGE_STATE = 4,       /* It lasts between steps. */
    ISOBIT_USAGE_INTERMEDIATE = 5 /* Only launches use it. */
};

typedef struct IsobitBinding {
    size_t size;
    void *buffer; /* Your handle, which the host never dereferences. */
    size_t offset; /* A multiple of 256. */
    size_t bytes;
} IsobitBinding;

typedef struct IsobitLaunch {
    size_t size;
    const IsobitCall *call;
    void *lowering;                      /* IsobitLowering.state. It and the buffers last until `unlink`. */
    const IsobitBinding *const *inputs;  /* As many as the call has. */
    const IsobitBinding *const *outputs; /* None shares a buffer with another operand, unless the op works in place. */
    const IsobitBinding *scratch;        /* Or NULL. */
} IsobitLaunch;

/* One run of a step. It lasts until `done` is called. */
typedef struct IsobitRun {
    size_t size;
    uint64_t *nanoseconds; /* Unless it is NULL, write each launch's time here if you can. */
    void *context;
    /* Call it once, from any thread, when the step has finished or failed. `message` may be NULL. */
    void (*done)(void *context, IsobitStatus status, const char *message);
} IsobitRun;

/* A running total of energy. */
typedef struct IsobitMeter {
    size_t size;
    const char *name;
    uint64_t range;       /* The microjoules at which it starts again from 0, or 0. */
    uint32_t is_modelled; /* If so, its figures are labelled as estimates. */
    IsobitStatus (*read)(void *device, uint64_t *microjoules, char *error);
} IsobitMeter;

/* What `open` fills in. All that it points to lasts until `close`. `state` is each function's `device`. */
typedef struct IsobitDevice {
    size_t size;
    void *state;
    const char *description; /* A few words. More lines are shown as details. */
    size_t cpu_threads;      /* If it computes on the host's processor, on how many threads. This picks the meter. */
    const IsobitMeter *meter;
    /* Called last, after every buffer, lowering and step has been given back. It may be NULL. */
    void (*close)(void *device);

    /* Zeroed memory. `bytes` may be 0. Ranges are inside their buffers, and no step uses them meanwhile. */
    IsobitStatus (*allocate)(void *device, size_t bytes, uint32_t usage, void **buffer, char *error);
    void (*deallocate)(void *device, void *buffer);
    IsobitStatus (*write)(void *device, void *buffer, size_t offset, const void *from, size_t bytes, char *error);
    IsobitStatus (*read)(void *device, void *buffer, size_t offset, void *to, size_t bytes, char *error);

    /* Gets every launch of a step at once, in order, so a backend can compile them as one region. */
    IsobitStatus (*link)(void *device, const IsobitLaunch *const *launches, size_t count, void **step, char *error);
    void (*unlink)(void *device, void *step);
    /* Starts a step. It calls run->done, now or later, if and only if it returns ISOBIT_OK. One step never runs twice
     * at once. */
    IsobitStatus (*submit)(void *device, void *step, const IsobitRun *run, char *error);
} IsobitDevice;

/* Options are names and values in turn, and then NULL. */
typedef void (*IsobitAddOptions)(void *list, const char *const *options);

typedef struct IsobitBackend {
    size_t size;
    const char *name;
    void *data;
    /* It refuses options that it does not know. */
    IsobitStatus (*open)(void *data, const char *const *options, IsobitDevice *device, char *error);
    /* Adds the options that open each distinct device. If it is NULL there is one, with no options. */
    void (*devices)(void *data, IsobitAddOptions add, void *list);
    /* Adds other ways to open a device that must not change a bit. It may be NULL. */
    void (*variations)(void *data, const char *const *options, IsobitAddOptions add, void *list);
} IsobitBackend;

/* ---- The entry ---- */

/* It and all that it points to last for ever. */
typedef struct IsobitPlugin {
    size_t size;
    uint32_t abi_version;
    const IsobitKernel *const *kernels;
    size_t kernel_count;
    const IsobitBackend *const *backends;
    size_t backend_count;
    const char *error; /* If it is not NULL, the plug-in could not start, and this says why. */
} IsobitPlugin;

/* The only symbol that the host looks for. It calls nothing else until it has checked the result. */
#if defined(_WIN32)
__declspec(dllexport)
#elif defined(__GNUC__)
__attribute__((visibility("default")))
#endif
const IsobitPlugin *isobit_plugin(uint32_t host_abi_version);

#ifdef __cplusplus
}
#endif
#endif
