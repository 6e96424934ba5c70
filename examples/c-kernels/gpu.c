/* An exact negation of f32, as PTX for cuda and as WGSL for wgpu. Both flip the sign bit. */
#include <stdlib.h>

#include "isobit_plugin.h"

enum { THREADS = 256, MOST_GROUPS = 65535 };

static const char PTX[] =
    ".version 6.3\n.target sm_75\n.address_size 64\n"
    ".visible .entry negate(.param .u64 x, .param .u64 y, .param .align 4 .b8 params[4]) {\n"
    "  .reg .b32 %group, %thread, %i, %count, %word; .reg .b64 %address; .reg .pred %inside;\n"
    "  mov.u32 %group, %ctaid.x; mov.u32 %thread, %tid.x;\n"
    "  mul.lo.u32 %i, %group, 256; add.u32 %i, %i, %thread;\n"
    "  ld.param.u32 %count, [params]; setp.lt.u32 %inside, %i, %count; @!%inside bra end;\n"
    "  ld.param.u64 %address, [x]; cvta.to.global.u64 %address, %address; mad.wide.u32 %address, %i, 4, %address;\n"
    "  ld.global.b32 %word, [%address]; xor.b32 %word, %word, 0x80000000;\n"
    "  ld.param.u64 %address, [y]; cvta.to.global.u64 %address, %address; mad.wide.u32 %address, %i, 4, %address;\n"
    "  st.global.b32 [%address], %word;\n"
    "end: ret;\n}\n";

static const char WGSL[] =
    "@group(0) @binding(0) var<uniform> count: u32;\n"
    "@group(0) @binding(1) var<storage, read> x: array<u32>;\n"
    "@group(0) @binding(2) var<storage, read_write> y: array<u32>;\n"
    "@compute @workgroup_size(256) fn negate(@builtin(global_invocation_id) id: vec3<u32>) {\n"
    "  if id.x < count { y[id.x] = x[id.x] ^ 0x80000000u; }\n"
    "}\n";

typedef struct {
    IsobitCode code;
    uint32_t count;
} Negation;

/* `data` is the text. */
static IsobitStatus lower(void *data, const IsobitSite *site, IsobitLowering *lowering, char *error) {
    const IsobitType *x = site->call->inputs[0];
    size_t groups = (x->elements + THREADS - 1) / THREADS;
    if (x->dtype != ISOBIT_F32 || groups > MOST_GROUPS)
        return isobit_fail(ISOBIT_UNSUPPORTED, error, "it takes f32 that fits one row of groups");
    Negation *n = malloc(sizeof *n);
    if (!n) return isobit_fail(ISOBIT_FAILED, error, "out of memory");
    n->count = x->elements;
    n->code = (IsobitCode){.size = sizeof n->code, .text = data, .entry = "negate", .groups = {groups, 1, 1},
                           .threads = {THREADS, 1, 1}, .params = &n->count, .param_count = 1};
    lowering->state = n, lowering->release = free, lowering->code = &n->code;
    return ISOBIT_OK;
}

static const IsobitKernel cuda = {
    .size = sizeof cuda, .name = "my-neg", .backend = "cuda", .op = "neg", .priority = 10, .data = (void *)PTX, .lower = lower,
};
static const IsobitKernel wgpu = {
    .size = sizeof wgpu, .name = "my-neg", .backend = "wgpu", .op = "neg", .priority = 10, .data = (void *)WGSL, .lower = lower,
};
static const IsobitKernel *const kernels[] = {&cuda, &wgpu};

const IsobitPlugin *isobit_plugin(uint32_t host_abi_version) {
    static const IsobitPlugin plugin = {
        .size = sizeof plugin, .abi_version = ISOBIT_ABI_VERSION, .kernels = kernels, .kernel_count = 2,
    };
    return &plugin;
}
