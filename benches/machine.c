// Measures the processor's limits with this many threads: fused multiply-adds, and reading memory.
//
// Build: cc -O2 -march=native -ffp-contract=fast -fopenmp machine.c
// Usage: machine THREADS MEBIBYTES
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#else
enum { LANES = 4, CHAINS = 24 };
#endif
enum { TRIALS = 5, PASSES = 4, STEPS = 4 << 20 };
typedef float Vector __attribute__((vector_size(4 * LANES)));

static volatile float seed = 0.5f, sink;

static void keep(Vector vector) {
    for (int lane = 0; lane < LANES; lane++) sink = vector[lane];
}

static double gflop_s(int threads) {
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        Vector factor = seed + (Vector){0}, sums[CHAINS];
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = seed + (Vector){0};
        for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
            for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
        }
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) keep(sums[i]);
    }
    return 2e-9 * LANES * CHAINS * STEPS * threads / (omp_get_wtime() - start);
}

// Each thread reads its share as streams side by side, fetching `lead` bytes ahead unless that is 0.
static inline __attribute__((always_inline)) void read_share(const Vector *share, size_t len, int streams, int lead) {
    enum { LINE = 16 / LANES, STEP = 4 };
    Vector sums[STEP] = {{0}};
    for (size_t i = 0; i + STEP <= len; i += STEP) {
#pragma GCC unroll 4
        for (int stream = 0; stream < streams; stream++) {
#pragma GCC unroll 4
            for (int j = 0; j < STEP; j++) {
                const Vector *at = share + stream * len + i + j;
                if (lead && j % LINE == 0) __builtin_prefetch((const char *)at + lead);
                sums[j] += *at;
            }
        }
    }
    keep(sums[0] + sums[1] + sums[2] + sums[3]);
}

// Processors differ in the way of reading that they like best.
enum { WAYS = 5 };

static double gb_s(int threads, int way, const Vector *memory, size_t bytes) {
    size_t len = bytes / sizeof(Vector) / threads;
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        const Vector *share = memory + omp_get_thread_num() * len;
        if (way == 0) read_share(share, len, 1, 0);
        if (way == 1) read_share(share, len, 1, 4096);
        if (way == 2) read_share(share, len / 2, 2, 0);
        if (way == 3) read_share(share, len / 4, 4, 0);
        if (way == 4) read_share(share, len / 4, 4, 512);
    }
    return 1e-9 * bytes / (omp_get_wtime() - start);
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(int argc, char **argv) {
    int threads = argc == 3 ? atoi(argv[1]) : 0, mebibytes = argc == 3 ? atoi(argv[2]) : 0;
    if (threads < 1 || mebibytes < 1) return fputs("usage: machine THREADS MEBIBYTES\n", stderr), 2;
    // The odd pages keep the streams out of each other's cache sets.
    size_t bytes = ((size_t)mebibytes << 20) + 13 * 4096;
    Vector *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return perror("mmap"), 2;
    madvise(memory, bytes, MADV_HUGEPAGE);
    memset(memory, 0x30, bytes);

    double arithmetic = 0, reading = 0, totals[WAYS] = {0};
    for (int trial = 0; trial < TRIALS; trial++) {
        arithmetic = larger(arithmetic, gflop_s(threads));
        for (int pass = 0; pass < PASSES; pass++) {
            for (int way = 0; way < WAYS; way++) totals[way] += 1 / gb_s(threads, way, memory, bytes);
        }
    }
    // What the best way sustains, since a model is read over and over.
    for (int way = 0; way < WAYS; way++) reading = larger(reading, TRIALS * PASSES / totals[way]);
    printf("{\"gflop_s\": %.2f, \"gb_s\": %.2f}\n", arithmetic, reading);
}
