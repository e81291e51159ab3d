/* Finds a process's shared segments from outside the library that made them. */
#ifndef MAPPINGS_H
#define MAPPINGS_H

#include "check.h"

#include <stdio.h>
#include <string.h>

enum { MAX_MAPPINGS = 128 };

typedef struct {
    uint8_t *start;
    size_t length;
    char path[256];
} mapping;

/* The writable shared mappings whose file name contains `name`. Folders do not count. */
static inline int find_mappings(const char *name, mapping found[MAX_MAPPINGS])
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps != NULL);
    int count = 0;
    for (char line[8 * KIB]; fgets(line, sizeof line, maps);) {
        unsigned long from, to;
        char access[5];
        mapping entry;
        if (sscanf(line, "%lx-%lx %4s %*s %*s %*s %255[^\n]", &from, &to, access, entry.path) != 4)
            continue;
        const char *file = strrchr(entry.path, '/');
        if (access[1] != 'w' || access[3] != 's' || !file || !strstr(file, name))
            continue;
        CHECK(count < MAX_MAPPINGS);
        entry.start = (uint8_t *)from;
        entry.length = to - from;
        found[count++] = entry;
    }
    fclose(maps);
    return count;
}

#endif
