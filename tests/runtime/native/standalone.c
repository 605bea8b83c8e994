/* Loads stored partitions with no ORT and no Python, for a sanitizer or an emulator to watch.
 *
 * Its input, in the encoding of runtime/loading/wire.py, is a list of archives, each with a manifest's name
 * and a list of runs. A run lists its inputs, each as a shape and its bytes. For each archive it
 * prints a line, "ok" or what is wrong, and for each run every output's shape and bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "loader/loader.h"

enum { TASK_COUNT = 3 };

static bool run_in_turn(void *pool, void (*task)(void *, size_t), size_t count, void *argument) {
  for (size_t number = 0; number < count; number++) task(argument, number);
  return true;
}

static bool never_stop(void *run) { return false; }

/* In an allocation of its own, so that a sanitizer sees any read past its end. */
static void *copy_of(const void *data, size_t size) { return memcpy(malloc(size), data, size); }

static bool try_entry(const Entry *entry, const Argument *inputs) {
  Argument arguments[FIRST_INPUT + entry->input_count + entry->weight_count + entry->output_count];
  Argument *weights = arguments + FIRST_INPUT + entry->input_count;
  Argument *outputs = weights + entry->weight_count;
  int64_t *table = arguments[TABLE].data = calloc(entry->table_size, sizeof *table);
  memcpy(arguments + FIRST_INPUT, inputs, entry->input_count * sizeof *inputs);
  for (size_t i = 0; i < entry->weight_count; i++) weights[i].data = (void *)entry->weights[i];
  table[TASKS] = TASK_COUNT;
  entry_plan(entry, arguments);
  if (table[FAULT]) return false;

  const Port *ports = entry->ports + entry->input_count;
  size_t sizes[entry->output_count];
  for (size_t i = 0, dim = OUTPUT_DIMS; i < entry->output_count; dim += ports[i++].rank) {
    sizes[i] = ports[i].item_bytes;
    for (size_t axis = 0; axis < ports[i].rank; axis++) sizes[i] *= table[dim + axis];
    outputs[i] = (Argument){malloc(sizes[i]), table + dim};
  }
  arguments[ARENA].data = malloc(table[ARENA_BYTES]);
  entry_run(entry, NULL, arguments, &(Services){NULL, run_in_turn, never_stop, TASK_COUNT});
  for (size_t i = 0; i < entry->output_count; i++) {
    fwrite(&ports[i].rank, sizeof ports[i].rank, 1, stdout);
    fwrite(outputs[i].shape, sizeof(int64_t), ports[i].rank, stdout);
    fwrite(outputs[i].data, 1, sizes[i], stdout);
  }
  return table[FAULT] == 0;
}

static void run(const Manifest *manifest, Reader *reader) {
  size_t count = read_count(reader);
  Argument inputs[count + 1];
  for (size_t i = 0; i < count; i++) {
    Bytes shape = read_bytes(reader), data = read_bytes(reader);
    inputs[i] = (Argument){copy_of(data.data, data.size), copy_of(shape.data, shape.size)};
  }
  for (size_t i = 0; i < manifest->count; i++)
    if (try_entry(manifest->entries[i], inputs)) return;
  fputs("no variant ran these inputs\n", stderr);
  exit(1);
}

/* Reads all that a loaded partition points to. */
static void touch(Manifest *manifest) {
  volatile size_t sink = 0;
  for (size_t left = read_count(&manifest->packed_weights); left > 0; left--)
    sink += strlen(read_text(&manifest->packed_weights));
  for (size_t i = 0; i < manifest->count; i++) {
    const Entry *entry = manifest->entries[i];
    sink += *(const char *)entry->plan + *(const char *)entry->main;
    for (size_t j = 0; j < entry->input_count + entry->output_count; j++)
      sink += strlen(entry->ports[j].name);
    for (size_t j = 0; j < entry->fault_count; j++)
      sink += strlen(entry->faults[j].before_value) + strlen(entry->faults[j].after_value);
  }
}

int main(void) {
  size_t size = 0, room = 1 << 20;
  char *input = malloc(room);
  while ((size += fread(input + size, 1, room - size, stdin)) == room)
    input = realloc(input, room *= 2);

  Reader reader = {{input, size}};
  for (size_t left = read_count(&reader); left > 0; left--) {
    Bytes file = read_bytes(&reader);
    file.data = copy_of(file.data, file.size);
    const char *name = read_text(&reader);
    Archive archive = {0};
    Manifest manifest = {0};
    Problem problem = {"ok"};
    bool is_loaded = archive_open(file, false, &archive, &problem) &&
                     manifest_load(&archive, name, ANY_TARGET, &manifest, &problem);
    printf("%.*s\n", (int)strcspn(problem.text, "\n"), problem.text);
    if (is_loaded) touch(&manifest);
    for (size_t runs = read_count(&reader); is_loaded && runs > 0; runs--) run(&manifest, &reader);
    for (size_t i = 0; i < manifest.count; i++) entry_free(manifest.entries[i]);
    archive_close(&archive);
    free((void *)file.data);
  }
  free(input);
  return reader.failed;
}
