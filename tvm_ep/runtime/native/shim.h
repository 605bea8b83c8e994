/* What the shim's files share. The shim is the provider's native half: ORT's plugin structs, and
 * everything that happens on each run. `shim.py` declares the exported functions to Python. */
#pragma once

#include <stdatomic.h>
#include <tvm/ffi/c_api.h>

#include "ort.h"

#define EXPORT __attribute__((visibility("default")))

/* ---- arena.c ---- */

/* Memory that serves one run at a time. A session has one for each run that was ever concurrent. */
typedef struct Arena {
  struct Arena *next;
  atomic_bool busy;
  char *data;
  size_t capacity;
} Arena;

typedef _Atomic(Arena *) ArenaPool;

/* An idle arena of at least that size, or NULL if there is no memory. */
Arena *arena_acquire(ArenaPool *pool, size_t bytes);
void arena_release(Arena *arena);
void arena_free_all(ArenaPool *pool);

/* ---- threads.c ---- */

/* Until `threads_leave`, this thread's parallel launches run that many tasks on ORT's pool. */
void threads_enter(OrtKernelContext *context, int tasks);
void threads_leave(void);

/* ---- plugin.c ---- */

/* One session's provider. */
typedef struct {
  OrtEp ort;
  const char *name;
  TVMFFIObjectHandle python; /* a Function(method, ...), which keeps the Python provider alive */
  OrtStatus *failure;        /* an error that ORT would have swallowed, kept for Compile */
  ArenaPool arenas;
  bool has_trimmed;
} Provider;

/* As `Method` in shim.py. */
enum Method { GET_CAPABILITY, COMPILE, ADD_VARIANT, ADD_RUNNER, RAISE_FAULT, RAISE_WRONG_TYPE };

/* Calls a method of the Python provider. Arguments are integers or addresses. */
OrtStatus *call_python(Provider *provider, enum Method method, const int64_t *args, int count);
#define CALL_PYTHON(provider, method, ...)                \
  call_python(provider, method, (int64_t[]){__VA_ARGS__}, \
              sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* Calls a tvm-ffi Function, and turns its error into a status. `result` may be NULL. */
OrtStatus *call_function(TVMFFIObjectHandle function, TVMFFIAny *args, int count,
                         TVMFFIAny *result);
OrtStatus *out_of_memory(size_t bytes);

/* The fields of a tvm-ffi object follow its header. */
#define FIELDS(type, object) ((type *)((TVMFFIObject *)(object) + 1))
