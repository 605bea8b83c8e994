/* Reading and loading stored code. None of this knows ORT or Python.
 *
 * Python prepares all that is read here, and `runtime/loading/wire.py` gives the encoding. Every
 * size and offset is checked, since a file may be damaged. */
#pragma once

#include "host/host.h"

/* As in runtime/program/program.py. */
enum { ABI = 2, ALIGNMENT = 64, MOST_VARIANTS = 64, MOST_TASKS = 256, COUNTER_BYTES = 64 };
enum { TASKS = 0, FAULT = 1, FAULT_VALUE = 2, ARENA_BYTES = 3, OUTPUT_DIMS = 6 };
enum { TABLE = 0, ARENA = 1, FIRST_INPUT = 2 };

/* ---- wire.c ---- */

/* After a failed read, all reads give zero or nothing. So one check at the end is enough. */
typedef struct {
  Bytes rest;
  bool failed;
} Reader;

size_t read_number(Reader *reader, size_t most);
size_t read_count(Reader *reader); /* of a list */
Bytes read_bytes(Reader *reader);
const char *read_text(Reader *reader);

/* ---- checksum.c ---- */

/* XXH64. Of a mapped file, it lets go of the pages that it has read. */
uint64_t checksum(Bytes bytes, bool is_mapped);

/* ---- imports.c ---- */

/* A function that generated code may call. */
typedef struct {
  const char *name;
  void *function;
  Signature signature;
} Import;

/* NULL if there is none of that name. */
EXPORT const Import *tvm_ep_import(const char *name);

/* ---- image.c ---- */

/* A program's machine code, ready to run. */
typedef struct {
  char *code;
  size_t size, allocated; /* the second counts the bridges after the code too */
} Image;

bool image_load(Bytes stored, Image *image, Problem *problem);
void image_unload(Image *image);

/* ---- entry.c ---- */

typedef struct {
  void *data;
  const int64_t *shape; /* of an input */
} Argument;

typedef struct {
  const char *name;
  int onnx_type;
  size_t item_bytes, rank;
  size_t in_place; /* of an output: 1 + the input whose memory it may have, or 0 */
  /* Kernels write an output of strings as int64 positions in this list. */
  const char **texts;
  size_t text_count;
} Port;

typedef struct {
  bool is_guard, has_value;
  const char *before_value, *after_value;
} Fault;

/* As `Entry` in runtime/program/program.py. Its texts point into its description. */
typedef struct {
  const void *plan, *main, *task, *vm_call, *vm_test; /* functions in its image */
  size_t table_size, input_count, output_count, weight_count, fault_count;
  Port *ports; /* the inputs, then the outputs */
  Fault *faults;
  const void **weights; /* for the caller to fill */
} Entry;

/* NULL if the description is malformed or memory runs out. */
Entry *entry_read(Bytes description, const Image *image);
void entry_free(Entry *entry);

/* ---- launch.c ---- */

/* What generated code needs of whoever runs it. Any thread may call the functions. */
typedef struct {
  void *run;
  /* Runs that many workers, side by side or in turn, and returns when all have ended. */
  bool (*run_workers)(void *run, void (*worker)(void *, size_t), size_t count, void *argument);
  bool (*should_stop)(void *run);
  int cores; /* more workers than this could only get in each other's way */
} Services;

/* One use of a kernel, as `CallField` in runtime/program/program.py. Its arguments follow it. */
typedef struct Call {
  int64_t kernel, tasks, work, *timing, pieces, rounds, later_tasks;
  struct Call *next;
} Call;

typedef enum { FINISHED, STOPPED, NOT_LAUNCHED } Outcome;

/* The calls of a run that have yet to be made, in order. */
typedef struct {
  const Entry *entry;
  const Services *services;
  Outcome outcome;
  Call *first, *last;
} Queue;

void queue_add(Queue *queue, Call *call);
/* Returns when all its calls have ended, and leaves it empty. */
void queue_run(Queue *queue);

/* ---- calls.c ---- */

/* An entry's main function in TVM's virtual machine, and tvm-ffi's TVMFFIFunctionCall. */
struct FfiValue;
typedef struct {
  void *function; /* NULL for the graph executor */
  int (*call)(void *function, struct FfiValue *arguments, int32_t count, struct FfiValue *result);
} Vm;

void entry_plan(const Entry *entry, Argument *arguments);
/* Runs the kernels. `vm` may be NULL. */
Outcome entry_run(const Entry *entry, const Vm *vm, Argument *arguments, const Services *services);

/* The import by which `main` starts a kernel. Unless it is awaited, it may run after this returns. */
int queue_kernel(Call *call, int64_t is_awaited);
/* Whether the run was stopped or has failed, so that no more kernels will run. A loop asks it. */
int has_run_ended(void);

/* ---- archive.c ---- */

enum { FORMAT_VERSION = 3, NAME_BYTES = 32 };

typedef struct {
  Bytes file;
  bool is_mapped; /* from a file */
  size_t version;
  Bytes index; /* a row for each blob; of format 1, the whole file and no rows */
  size_t count;
  uint64_t index_checksum;
  struct Known {
    bool is_checked;
    Image image;
  } *known; /* of each blob */
} Archive;

bool archive_open(Bytes file, bool is_mapped, Archive *archive, Problem *problem);
void archive_close(Archive *archive);
/* Whether all of it still is as when it was opened. */
bool archive_is_intact(const Archive *archive);
bool archive_has(const Archive *archive, const char *name);
bool archive_blob(Archive *archive, const char *name, Bytes *blob, Problem *problem);
const Image *archive_image(Archive *archive, const char *name, Problem *problem);

/* ---- manifest.c ---- */

/* A partition of a context model, with the best of its code for this CPU. */
typedef struct {
  bool is_stale;            /* after a failure: it is whole, but has no code that can run here */
  const char *needs_python; /* why, or "" */
  size_t late_count;        /* weights that are the node's last inputs, and that Python packs */
  Reader packed_weights;    /* a list of the others' names */
  size_t target;            /* which of the stored targets */
  size_t count;
  Entry *entries[MOST_VARIANTS]; /* the caller frees them, even after a failure */
} Manifest;

enum { ANY_TARGET = -1 };

bool manifest_load(Archive *archive, const char *name, int64_t target, Manifest *manifest,
                   Problem *problem);

/* ---- payload.c ---- */

/* An archive in memory. All the sessions that use it share it. The host's lock guards the payloads
 * and whatever is read from their archives, so hold it for all but the last of these. */
typedef struct Payload Payload;

Payload *payload_map(const char *path, Problem *problem);
/* Takes over allocated pages of `size + 1` bytes. */
Payload *payload_adopt(char *pages, size_t size, Problem *problem);
Archive *payload_archive(Payload *payload);
void payload_release(Payload *payload);
/* Whether its file still holds what was loaded. That usually costs one system call. */
bool payload_is_intact(Payload *payload);
