/* Finding and checking the blobs of an archive. docs/formats.md gives the layout. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "stored.h"

enum { FORMAT_VERSION = 3, HEADER_BYTES = 64, ROW_BYTES = NAME_BYTES + 3 * 8 };
enum { STRETCH = 8 << 20 }; /* bytes, and a multiple of any page's size */
static const char MAGIC[8] = "TVMEP\r\n";

/* ---- XXH64, with a seed of 0 ---- */

static const uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
                      P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

static uint64_t load(const char *data, size_t size) {
  uint64_t value = 0;
  memcpy(&value, data, size);
  return value;
}

static uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }
static uint64_t mix(uint64_t lane, uint64_t word) { return rotate(lane + word * P2, 31) * P1; }

/* A large blob is often a table of which few rows are used, so its pages are let go once read. */
static uint64_t checksum(Bytes bytes, bool is_mapped) {
  const char *at = bytes.data, *end = at + bytes.size;
  uint64_t hash = P5;
  if (bytes.size >= 32) {
    uint64_t a = P1 + P2, b = P2, c = 0, d = -P1;
    for (; end - at >= 32; at += 32) {
      a = mix(a, load(at, 8)), b = mix(b, load(at + 8, 8));
      c = mix(c, load(at + 16, 8)), d = mix(d, load(at + 24, 8));
      if ((uintptr_t)at % STRETCH == 0 && is_mapped && at - bytes.data >= STRETCH)
        madvise((void *)(at - STRETCH), STRETCH, MADV_DONTNEED);
    }
    hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
    uint64_t lanes[] = {a, b, c, d};
    for (size_t i = 0; i < COUNT(lanes); i++) hash = (hash ^ mix(0, lanes[i])) * P1 + P4;
  }
  hash += bytes.size;
  for (; end - at >= 8; at += 8) hash = rotate(hash ^ mix(0, load(at, 8)), 27) * P1 + P4;
  for (; end - at >= 4; at += 4) hash = rotate(hash ^ load(at, 4) * P1, 23) * P2 + P3;
  for (; at < end; at++) hash = rotate(hash ^ load(at, 1) * P5, 11) * P1;
  hash = (hash ^ hash >> 33) * P2;
  hash = (hash ^ hash >> 29) * P3;
  return hash ^ hash >> 32;
}

/* ---- The archive ---- */

bool archive_open(Bytes file, Archive *archive, Problem *problem) {
  if (memcmp(file.data, MAGIC, file.size < sizeof MAGIC ? file.size : sizeof MAGIC) != 0)
    return complain(problem, "it was not written by tvm_ep");
  if (file.size < HEADER_BYTES)
    return complain(problem, "it is cut short, at %zu bytes", file.size);

  Reader header = {{file.data + sizeof MAGIC, HEADER_BYTES - sizeof MAGIC}};
  size_t version = read_number(&header, SIZE_MAX), size = read_number(&header, SIZE_MAX);
  if (version > FORMAT_VERSION)
    return complain(problem, "it has the newer format %zu; upgrade tvm_ep", version);
  if (version < FORMAT_VERSION)
    return complain(problem, "it has the older format %zu; compile it again with "
                             "`tvm-ep compile MODEL_ctx.onnx -o DIR`, which does not need the "
                             "original model", version);
  if (file.size < size)
    return complain(problem, "it is cut short, at %zu of %zu bytes", file.size, size);

  size_t index_size = read_number(&header, file.size - HEADER_BYTES);
  size_t count = read_number(&header, index_size / ROW_BYTES);
  Bytes index = {file.data + file.size - index_size, index_size};
  bool is_sealed = read_number(&header, SIZE_MAX) == (checksum(index, false) ^ count);
  if (!is_sealed || header.failed || size != file.size)
    return complain(problem, "it was altered: its header does not match its index");

  *archive = (Archive){file, index.data, count, calloc(count + 1, sizeof *archive->known)};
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
  return bsearch(name, archive->rows, archive->count, ROW_BYTES, compare_names);
}

bool archive_has(const Archive *archive, const char *name) { return find_row(archive, name); }

static struct Known *check(Archive *archive, const char *name, Bytes *blob, Problem *problem) {
  const char *row = find_row(archive, name);
  Reader reader = {{row ? row + NAME_BYTES : "", row ? ROW_BYTES - NAME_BYTES : 0}};
  size_t offset = read_number(&reader, archive->file.size);
  *blob = (Bytes){archive->file.data + offset, read_number(&reader, archive->file.size - offset)};
  if (reader.failed) return complain(problem, "it is malformed: a blob is missing"), NULL;

  struct Known *known = archive->known + (row - archive->rows) / ROW_BYTES;
  if (!known->is_checked)
    known->is_checked = read_number(&reader, SIZE_MAX) == checksum(*blob, archive->is_mapped);
  if (known->is_checked) return known;
  complain(problem, "it was altered: the %zu bytes at %zu fail their checksum", blob->size, offset);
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
