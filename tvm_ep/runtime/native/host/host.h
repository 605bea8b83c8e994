/* All that the library needs of the compiler, the operating system and the CPU. linux*.c and
 * windows*.c each implement it, and no file outside this folder knows which. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#define FORMAT_AT(position)
#define HOST_TEXT(text) L##text
typedef wchar_t HostChar; /* of ORT's paths */
#else
#define EXPORT __attribute__((visibility("default")))
#define FORMAT_AT(position) __attribute__((format(printf, position, position + 1)))
#define HOST_TEXT(text) text
typedef char HostChar;
#endif

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL _Thread_local
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct {
  const char *data;
  size_t size;
} Bytes;

/* ---- Errors ---- */

/* Why something cannot be used, as the end of a sentence. */
typedef struct {
  char text[1024];
} Problem;

/* Writes the problem, and returns false. */
bool complain(Problem *problem, const char *format, ...) FORMAT_AT(2);

/* ---- The CPU ---- */

EXPORT const char *tvm_ep_architecture(void);

/* Whether the CPU has a feature, by LLVM's name, and the operating system supports it too. */
EXPORT bool tvm_ep_has_feature(const char *name);

/* The cores that this process may keep busy. `root` is "", except in tests. */
EXPORT int tvm_ep_usable_cores(const char *root);

/* The cores on which this thread may run, though a quota may not let it keep them all busy. */
int host_allowed_cores(void);

/* For a thread that waits in a loop: a hint to the CPU, and giving way to another thread. */
void host_pause(void);
void host_yield(void);

/* A steady clock, as seconds and nanoseconds. */
void host_read_clock(int64_t now[2]);

/* ---- Memory ---- */

/* Whole pages of zeros, which take memory only once they are written. NULL if there are none. */
EXPORT char *tvm_ep_allocate_pages(size_t bytes);
EXPORT void tvm_ep_free_pages(char *pages, size_t bytes);
/* Asks for huge pages in a part of such an allocation, where the system gives them unprivileged. */
EXPORT void tvm_ep_prefer_huge_pages(char *start, size_t bytes);
/* Gives back the memory of the whole pages within such a part. They stay usable. */
EXPORT void tvm_ep_discard_pages(char *start, size_t bytes);
/* Gives back what `free` has kept. */
void host_trim_heap(void);

/* ---- Generated code ----
 * On x86-64 it follows the System V convention on every system, so that one context model runs on
 * all. Where the system has another convention, calls in both directions cross a bridge. */

/* Makes allocated pages executable and read-only, at the same address. */
bool host_seal_code(char *pages, size_t bytes, Problem *problem);

/* Calls a generated function of up to four integers. */
int host_call(const void *function, intptr_t a, intptr_t b, intptr_t c, intptr_t d);

/* The kinds of C function that generated code may call. */
typedef enum {
  UNIFORM,            /* up to four integers, or up to four floats */
  FLOAT_AND_INTEGERS, /* one float, and then up to two integers */
} Signature;

extern const size_t BRIDGE_BYTES;

/* The address at which generated code calls a C function. It may write `BRIDGE_BYTES` of code into
 * `room`, which the caller then seals. */
void *host_bridge(char *room, void *function, Signature signature);

/* ---- Files. Their paths are UTF-8 on Windows. ---- */

typedef struct {
  Bytes bytes;
  uint64_t identity[3]; /* equal only for one and the same file */
  intptr_t handle;
  struct Watch *watch;
} MappedFile;

/* A watched file stays open for `host_file_state`, and reads as zeros once it is cut short. */
EXPORT bool tvm_ep_map_file(const char *path, bool is_watched, MappedFile *file, Problem *problem);
EXPORT void tvm_ep_unmap_file(MappedFile *file);
/* Lets go of the memory behind a part of a mapped file. It is read again when next needed. */
EXPORT void tvm_ep_drop_file_pages(const char *start, size_t bytes);

typedef struct {
  uint64_t size;
  uint64_t written, changed; /* when its content last changed, and when anything about it did */
  bool is_settled;           /* the last change is too old to be still under way */
  bool has_lost_pages;       /* it was read while it was cut short */
} FileState;

FileState host_file_state(const MappedFile *file);

/* The length of a path's folder, with its last separator. */
size_t host_folder_length(const char *path);
/* Whether a name is absolute, or climbs out of the folder that it is relative to. */
bool host_leaves_folder(const char *name);
/* One of ORT's paths, for the caller to free. NULL if memory runs out. */
char *host_path_as_text(const HostChar *path);

/* ---- The library's one lock. It is not reentrant, and a fork waits for it. ---- */

void host_lock(void);
void host_unlock(void);
