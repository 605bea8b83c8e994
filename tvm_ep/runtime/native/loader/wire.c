/* Numbers, bytes and texts, read from memory that may be damaged. */
#include <string.h>

#include "loader/loader.h"

static Bytes take(Reader *reader, size_t size) {
  reader->failed |= size > reader->rest.size;
  if (reader->failed) return (Bytes){"", 0};
  Bytes taken = {reader->rest.data, size};
  reader->rest = (Bytes){taken.data + size, reader->rest.size - size};
  return taken;
}

size_t read_number(Reader *reader, size_t most) {
  uint64_t number = 0;
  Bytes bytes = take(reader, sizeof number);
  memcpy(&number, bytes.data, bytes.size);
  reader->failed |= number > most;
  return reader->failed ? 0 : number;
}

size_t read_count(Reader *reader) {
  return read_number(reader, reader->rest.size / sizeof(uint64_t));
}

Bytes read_bytes(Reader *reader) { return take(reader, read_number(reader, SIZE_MAX)); }

const char *read_text(Reader *reader) {
  Bytes bytes = read_bytes(reader);
  reader->failed |= bytes.size == 0 || bytes.data[bytes.size - 1] != '\0';
  return reader->failed ? "" : bytes.data;
}
