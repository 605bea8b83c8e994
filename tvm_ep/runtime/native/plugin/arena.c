/* The pool of arenas. It takes no lock, so a forked child can always use it. */
#include <stdlib.h>

#include "plugin/plugin.h"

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
  /* A decoder asks for a little more for every token. Pages that no run touches cost nothing. */
  size_t capacity = bytes + bytes / 4 + PAGE;
  char *data = tvm_ep_allocate_pages(capacity);
  if (!data) return false;
  if (capacity >= HUGE_PAGE) tvm_ep_prefer_huge_pages(data, capacity);
  if (arena->data) tvm_ep_free_pages(arena->data, arena->capacity);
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
      tvm_ep_free_pages(arena->data, arena->capacity);
      arena->data = NULL;
    }
    arena_release(arena);
  }
}

void arena_free_all(ArenaPool *pool) {
  for (Arena *arena = *pool, *next; arena; arena = next) {
    next = arena->next;
    if (arena->data) tvm_ep_free_pages(arena->data, arena->capacity);
    free(arena);
  }
}
