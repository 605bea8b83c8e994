/* Reading what `describe` in runtime/loading/wire.py says of an entry. */
#include <stdlib.h>

#include "loader/loader.h"

enum { MOST_RANK = 1 << 10, MOST_ITEM_BYTES = 16, MOST_ITEMS = 1 << 26 };

enum { ONNX_STRING = 8 };

static void read_texts(Reader *reader, Port *port) {
  size_t count = read_count(reader);
  port->texts = calloc(count + 1, sizeof *port->texts);
  reader->failed |= !port->texts || port->item_bytes != sizeof(int64_t);
  while (port->texts && port->text_count < count)
    port->texts[port->text_count++] = read_text(reader);
}

static void read_ports(Reader *reader, Entry *entry) {
  size_t output_dims = 0;
  for (size_t i = 0; i < entry->input_count + entry->output_count; i++) {
    Port *port = entry->ports + i;
    port->name = read_text(reader);
    port->onnx_type = read_number(reader, INT32_MAX);
    port->item_bytes = read_number(reader, MOST_ITEM_BYTES);
    port->rank = read_number(reader, MOST_RANK);
    if (port->onnx_type == ONNX_STRING) read_texts(reader, port);
    port->in_place = read_number(reader, entry->input_count);
    if (i >= entry->input_count) output_dims += port->rank;
  }
  reader->failed |= OUTPUT_DIMS + output_dims > entry->table_size;
}

static void read_faults(Reader *reader, Entry *entry) {
  for (Fault *fault = entry->faults; fault < entry->faults + entry->fault_count; fault++) {
    fault->is_guard = read_number(reader, 1);
    fault->has_value = read_number(reader, 1);
    fault->before_value = read_text(reader);
    fault->after_value = read_text(reader);
  }
}

Entry *entry_read(Bytes description, const Image *image) {
  Reader reader = {description};
  Entry *entry = calloc(1, sizeof *entry);
  if (!entry) return NULL;
  entry->plan = image->code + read_number(&reader, image->size - 1);
  entry->main = image->code + read_number(&reader, image->size - 1);
  entry->task = image->code + read_number(&reader, image->size - 1);
  entry->vm_call = image->code + read_number(&reader, image->size - 1);
  entry->vm_test = image->code + read_number(&reader, image->size - 1);
  entry->table_size = read_number(&reader, MOST_ITEMS);
  entry->weight_count = read_number(&reader, MOST_ITEMS);
  entry->input_count = read_count(&reader);
  entry->output_count = read_count(&reader);
  entry->fault_count = read_count(&reader);

  entry->ports = calloc(entry->input_count + entry->output_count + 1, sizeof(Port));
  entry->faults = calloc(entry->fault_count + 1, sizeof(Fault));
  entry->weights = calloc(entry->weight_count + 1, sizeof(void *));
  if (entry->ports && entry->faults && entry->weights) {
    read_ports(&reader, entry);
    read_faults(&reader, entry);
    if (!reader.failed) return entry;
  }
  entry_free(entry);
  return NULL;
}

void entry_free(Entry *entry) {
  if (!entry) return;
  for (size_t i = 0; entry->ports && i < entry->input_count + entry->output_count; i++)
    free(entry->ports[i].texts);
  free(entry->ports);
  free(entry->faults);
  free(entry->weights);
  free(entry);
}
