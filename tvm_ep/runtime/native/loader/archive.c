/* Finding and checking the blobs of an archive. docs/formats.md gives the layout. */
#include <stdlib.h>
#include <string.h>

#include "loader/loader.h"

enum { HEADER_BYTES = 64, ROW_BYTES = NAME_BYTES + 3 * 8 };
static const char MAGIC[8] = "TVMEP\r\n";

bool archive_open(Bytes file, bool is_mapped, Archive *archive, Problem *problem) {
  if (memcmp(file.data, MAGIC, file.size < sizeof MAGIC ? file.size : sizeof MAGIC) != 0)
    return complain(problem, "it was not written by tvm_ep");
  if (file.size < HEADER_BYTES)
    return complain(problem, "it is cut short, at %zu bytes", file.size);

  Reader header = {{file.data + sizeof MAGIC, HEADER_BYTES - sizeof MAGIC}};
  size_t version = read_number(&header, SIZE_MAX), size = read_number(&header, SIZE_MAX);
  if (version > FORMAT_VERSION)
    return complain(problem, "it has the newer format %zu; upgrade tvm_ep", version);
  if (file.size < size)
    return complain(problem, "it is cut short, at %zu of %zu bytes", file.size, size);

  if (version == 1) { /* only Python reads its blobs */
    *archive = (Archive){file, is_mapped, version, file, 0, checksum(file, is_mapped)};
    return true;
  }

  size_t index_size = read_number(&header, file.size - HEADER_BYTES);
  size_t count = read_number(&header, index_size / ROW_BYTES);
  Bytes index = {file.data + file.size - index_size, index_size};
  uint64_t index_checksum = checksum(index, false);
  bool is_sealed = read_number(&header, SIZE_MAX) == (index_checksum ^ count ^ (version - 2) << 32);
  if (!is_sealed || version == 0 || header.failed || size != file.size)
    return complain(problem, "it was altered: its header does not match its index");

  *archive = (Archive){file, is_mapped, version, index, count, index_checksum};
  archive->known = calloc(count + 1, sizeof *archive->known);
  return archive->known || complain(problem, "there is no memory for its index");
}

void archive_close(Archive *archive) {
  for (size_t i = 0; archive->known && i < archive->count; i++)
    image_unload(&archive->known[i].image);
  free(archive->known);
}

static int compare_names(const void *a, const void *b) { return memcmp(a, b, NAME_BYTES); }

static const char *find_row(const Archive *archive, const char *name) {
  if (strlen(name) != NAME_BYTES) return NULL;
  return bsearch(name, archive->index.data, archive->count, ROW_BYTES, compare_names);
}

bool archive_has(const Archive *archive, const char *name) { return find_row(archive, name); }

/* Finds a row's blob and the checksum that it should have. Returns false if it is out of bounds. */
static bool read_row(const Archive *archive, const char *row, Bytes *blob, uint64_t *expected) {
  Reader reader = {{row + NAME_BYTES, ROW_BYTES - NAME_BYTES}};
  size_t offset = read_number(&reader, archive->file.size);
  *blob = (Bytes){archive->file.data + offset, read_number(&reader, archive->file.size - offset)};
  *expected = read_number(&reader, SIZE_MAX);
  return !reader.failed;
}

bool archive_is_intact(const Archive *archive) {
  for (size_t i = 0; i < archive->count; i++) {
    Bytes blob;
    uint64_t expected;
    if (!read_row(archive, archive->index.data + i * ROW_BYTES, &blob, &expected)) return false;
    if (checksum(blob, false) != expected) return false;
  }
  return checksum(archive->index, false) == archive->index_checksum;
}

static struct Known *check(Archive *archive, const char *name, Bytes *blob, Problem *problem) {
  const char *row = find_row(archive, name);
  uint64_t expected;
  if (!row || !read_row(archive, row, blob, &expected))
    return complain(problem, "it is malformed: a blob is missing"), NULL;

  struct Known *known = archive->known + (row - archive->index.data) / ROW_BYTES;
  if (!known->is_checked) known->is_checked = checksum(*blob, archive->is_mapped) == expected;
  if (known->is_checked) return known;
  complain(problem, "it was altered: the %zu bytes at %zu fail their checksum", blob->size,
           (size_t)(blob->data - archive->file.data));
  return NULL;
}

bool archive_blob(Archive *archive, const char *name, Bytes *blob, Problem *problem) {
  return check(archive, name, blob, problem);
}

const Image *archive_image(Archive *archive, const char *name, Problem *problem) {
  Bytes blob;
  struct Known *known = check(archive, name, &blob, problem);
  if (!known || (!known->image.code && !image_load(blob, &known->image, problem))) return NULL;
  return &known->image;
}
