/* Preloaded into a process, this kills it just before its Nth rename or removal, where N is $KILL_AT. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void count(void) {
    static int calls;
    if (++calls == atoi(getenv("KILL_AT"))) raise(SIGKILL);
}

int rename(const char *from, const char *to) {
    count();
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int unlink(const char *path) {
    count();
    return unlinkat(AT_FDCWD, path, 0);
}
