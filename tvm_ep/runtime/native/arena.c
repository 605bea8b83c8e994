/* The pool of arenas. It takes no lock, so a forked child can always use it. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "plugin.h"

enum { PAGE = 4096, HUGE_PAGE = 2 << 20 };
enum { ALWAYS_KEPT = 8 << 20 }; /* bytes, as malloc keeps some: faulting pages in is slow */

static Arena *take_idle(ArenaPool *pool) {
  for (Arena *arena = *pool; arena; arena = arena->next)
    if (!atomic_exchange(&arena->busy, true)) return arena;

  Arena *arena = calloc(1, sizeof *arena);
  if (!arena) return NULL;
  arena->busy = true;
  while (!atomic_compare_exchange_weak(pool, &arena->next, arena)) continue;
  return arena;
}

static bool grow(Arena *arena, size_t bytes) {
  if (bytes > SIZE_MAX / 2) return false;
  /* A decoder asks for a little more at every step. Pages that no run touches cost nothing. */
  size_t capacity = bytes + bytes / 4 + PAGE;
  char *data = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return false;
  if (capacity >= HUGE_PAGE) madvise(data, capacity, MADV_HUGEPAGE);
  if (arena->data) munmap(arena->data, arena->capacity);
  arena->data = data;
  arena->capacity = capacity;
  return true;
}

Arena *arena_acquire(ArenaPool *pool, size_t bytes) {
  Arena *arena = take_idle(pool);
  if (!arena) return NULL;
  if ((arena->data && bytes <= arena->capacity) || grow(arena, bytes)) return arena;
  arena_release(arena);
  return NULL;
}

void arena_release(Arena *arena) {
  atomic_store_explicit(&arena->busy, false, memory_order_release);
}

void arena_shrink(ArenaPool *pool) {
  for (Arena *arena = *pool; arena; arena = arena->next) {
    if (atomic_exchange(&arena->busy, true)) continue;
    if (arena->data && arena->capacity > ALWAYS_KEPT) {
      munmap(arena->data, arena->capacity);
      arena->data = NULL;
    }
    arena_release(arena);
  }
}

void arena_free_all(ArenaPool *pool) {
  for (Arena *arena = *pool, *next; arena; arena = next) {
    next = arena->next;
    if (arena->data) munmap(arena->data, arena->capacity);
    free(arena);
  }
}
