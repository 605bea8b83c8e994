/* Reading and loading stored code. None of this knows ORT or Python.
 *
 * Python prepares all that is read here, and `runtime/loading/wire.py` gives the encoding. Every size and
 * offset is checked, since a file may be damaged. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* As in runtime/program/program.py. */
enum { ABI = 2, ALIGNMENT = 64, MOST_VARIANTS = 64 };
enum { TASKS = 0, FAULT = 1, FAULT_VALUE = 2, ARENA_BYTES = 3, OUTPUT_DIMS = 6 };
enum { TABLE = 0, ARENA = 1, FIRST_INPUT = 2 };

typedef struct {
  const char *data;
  size_t size;
} Bytes;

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

/* Why something cannot be used, as the end of a sentence. */
typedef struct {
  char text[1024];
} Problem;

/* Returns false. */
bool complain(Problem *problem, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* ---- cpu.c ---- */

extern const char ARCHITECTURE[];

/* By LLVM's name. It counts only if the operating system supports it too. */
EXPORT bool tvm_ep_has_feature(const char *name);

/* ---- imports.c ---- */

/* A function that generated code may call, or NULL. */
EXPORT void *tvm_ep_import(const char *name);

/* The two imports that the host of the code defines. */
typedef struct {
  void *barrier; /* always NULL, as the tasks may run one after another */
  int32_t tasks;
} TaskGroup;
typedef int (*TaskBody)(int task, TaskGroup *group, void *closure);
int parallel_launch(TaskBody body, void *closure, int requested_tasks);
int stop_requested(void);

/* ---- image.c ---- */

/* A program's machine code, ready to run. */
typedef struct {
  char *code;
  size_t size;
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
} Port;

typedef struct {
  bool is_guard, has_value;
  const char *before_value, *after_value;
} Fault;

/* As `Entry` in runtime/program/program.py. Its texts point into its description. */
typedef struct {
  int (*plan)(Argument *), (*main)(Argument *);
  size_t table_size, input_count, output_count, weight_count, fault_count;
  Port *ports; /* the inputs, then the outputs */
  Fault *faults;
  const void **weights; /* for the caller to fill */
} Entry;

/* NULL if the description is malformed or memory runs out. */
Entry *entry_read(Bytes description, const Image *image);
void entry_free(Entry *entry);

/* ---- archive.c ---- */

enum { NAME_BYTES = 32 };

typedef struct {
  Bytes file;
  const char *rows;
  size_t count;
  struct Known {
    bool is_checked;
    Image image;
  } *known;       /* of each blob */
  bool is_mapped; /* from a file; its opener sets this */
} Archive;

bool archive_open(Bytes file, Archive *archive, Problem *problem);
void archive_close(Archive *archive);
bool archive_has(const Archive *archive, const char *name);
bool archive_blob(Archive *archive, const char *name, Bytes *blob, Problem *problem);
const Image *archive_image(Archive *archive, const char *name, Problem *problem);

/* ---- manifest.c ---- */

/* A partition of a context model, with the best of its code for this CPU. */
typedef struct {
  Reader packed_weights; /* a list of their names */
  size_t target;         /* which of the stored targets */
  size_t count;
  Entry *entries[MOST_VARIANTS]; /* the caller frees them, even after a failure */
} Manifest;

bool manifest_load(Archive *archive, const char *name, Manifest *manifest, Problem *problem);
