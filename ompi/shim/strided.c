/* Packs and unpacks equal blocks at equal distances, such as MPI_Type_vector describes. Unlike
 * the convertor it keeps no position, and it copies small blocks without calling memcpy. */
#include "shim.h"

#include <string.h>

#include "opal/datatype/opal_datatype_internal.h"

/* From this size up, the C library's copy is worth its call. */
enum { LARGE_BLOCK = 256 };

/* Fills in `blocks` and `stride` if one item of `type` is a single run. */
static bool find_run(const opal_datatype_t *type, struct strided *layout, ptrdiff_t *start)
{
    const dt_elem_desc_t *steps = type->opt_desc.desc;
    if (type->flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) {
        layout->blocks = 1;
        layout->stride = 0;
        *start = type->true_lb;
        return true;
    }
    if (type->opt_desc.used == 1 && (steps[0].elem.common.flags & OPAL_DATATYPE_FLAG_DATA)) {
        layout->blocks = steps[0].elem.count;
        layout->stride = steps[0].elem.extent;
        *start = steps[0].elem.disp;
        return true;
    }
    if (type->opt_desc.used == 3 && steps[0].loop.common.type == OPAL_DATATYPE_LOOP &&
        (steps[1].elem.common.flags & OPAL_DATATYPE_FLAG_DATA) && steps[1].elem.count == 1) {
        layout->blocks = steps[0].loop.loops;
        layout->stride = steps[0].loop.extent;
        *start = steps[1].elem.disp;
        return true;
    }
    return false;
}

/* The buffer must not be empty. */
bool strided_describe(struct strided *layout, const void *address, size_t count,
                      const opal_datatype_t *type)
{
    ptrdiff_t start;
    if (!find_run(type, layout, &start)) {
        return false;
    }
    layout->first = (uintptr_t)address + (uintptr_t)start;
    layout->block = type->size / layout->blocks;
    layout->extent = type->ub - type->lb;
    if (layout->blocks == 1) {
        layout->stride = layout->extent;
    }
    /* Items that continue each other's rhythm make one long run. */
    if (layout->stride * (ptrdiff_t)layout->blocks == layout->extent) {
        layout->blocks *= count;
    }
    return true;
}

ALWAYS_INLINE void move_bytes(enum direction direction, uintptr_t user, char *packed, size_t length)
{
    /* Compilers split a plain copy of 32 bytes in two, even where one instruction would do. */
    typedef char wide __attribute__((vector_size(32), aligned(1), may_alias));
    if (__builtin_constant_p(length) && length % sizeof(wide) == 0) {
        wide *from = direction == SENDING ? (wide *)user : (wide *)packed;
        wide *to = direction == SENDING ? (wide *)packed : (wide *)user;
#pragma GCC unroll 2
        for (size_t i = 0; i < length / sizeof(wide); i++) {
            to[i] = from[i];
        }
    } else if (direction == SENDING) {
        memcpy(packed, (const void *)user, length);
    } else {
        memcpy((void *)user, packed, length);
    }
}

/* For a constant `block`, which becomes one load and one store. */
ALWAYS_INLINE void move_exact(enum direction direction, uintptr_t user, ptrdiff_t stride,
                              char *packed, size_t count, size_t block)
{
#pragma GCC unroll 4
    for (; count > 0; count--, user += (uintptr_t)stride, packed += block) {
        move_bytes(direction, user, packed, block);
    }
}

/* For a constant `word` of at most `block` bytes. The last word overlaps the one before it. */
ALWAYS_INLINE void move_in_words(enum direction direction, uintptr_t user, ptrdiff_t stride,
                                 char *packed, size_t count, size_t block, size_t word)
{
    size_t last = block - word;
    for (; count > 0; count--, user += (uintptr_t)stride, packed += block) {
        for (size_t at = 0; at < last; at += word) {
            move_bytes(direction, user + at, packed + at, word);
        }
        move_bytes(direction, user + last, packed + last, word);
    }
}

ALWAYS_INLINE void move_blocks(enum direction direction, uintptr_t user, ptrdiff_t stride,
                               char *packed, size_t count, size_t block)
{
    if (block == 8) {
        move_exact(direction, user, stride, packed, count, 8);
    } else if (block == 4) {
        move_exact(direction, user, stride, packed, count, 4);
    } else if (block == 16) {
        move_exact(direction, user, stride, packed, count, 16);
    } else if (block == 1) {
        move_exact(direction, user, stride, packed, count, 1);
    } else if (block == 32) {
        move_exact(direction, user, stride, packed, count, 32);
    } else if (block == 64) {
        move_exact(direction, user, stride, packed, count, 64);
    } else if (block >= LARGE_BLOCK) {
        move_in_words(direction, user, stride, packed, count, block, block);
    } else if (block >= 32) {
        move_in_words(direction, user, stride, packed, count, block, 32);
    } else if (block >= 8) {
        move_in_words(direction, user, stride, packed, count, block, 8);
    } else {
        move_in_words(direction, user, stride, packed, count, block, 2);
    }
}

ALWAYS_INLINE void move_range(enum direction direction, struct strided layout, uint64_t offset,
                              char *packed, size_t length)
{
    uint64_t index = offset / layout.block;
    uintptr_t item = layout.first + index / layout.blocks * (uintptr_t)layout.extent;
    size_t position = index % layout.blocks;

    size_t skipped = offset % layout.block;
    if (skipped != 0) {
        size_t head = layout.block - skipped < length ? layout.block - skipped : length;
        move_bytes(direction, item + position * (uintptr_t)layout.stride + skipped, packed, head);
        packed += head;
        length -= head;
        position++;
    }
    for (size_t whole = length / layout.block;;) {
        if (position == layout.blocks) {
            position = 0;
            item += (uintptr_t)layout.extent;
        }
        if (whole == 0) {
            break;
        }
        size_t run = layout.blocks - position < whole ? layout.blocks - position : whole;
        move_blocks(direction, item + position * (uintptr_t)layout.stride, layout.stride, packed,
                    run, layout.block);
        packed += run * layout.block;
        position += run;
        whole -= run;
    }
    size_t tail = length % layout.block;
    if (tail != 0) {
        move_bytes(direction, item + position * (uintptr_t)layout.stride, packed, tail);
    }
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

FOR_EACH_CPU size_t strided_pack(void *layout, uint64_t offset, void *bytes, size_t length)
{
    move_range(SENDING, *(const struct strided *)layout, offset, bytes, length);
    return length;
}

FOR_EACH_CPU size_t strided_unpack(void *layout, uint64_t offset, void *bytes, size_t length)
{
    move_range(RECEIVING, *(const struct strided *)layout, offset, bytes, length);
    return length;
}
