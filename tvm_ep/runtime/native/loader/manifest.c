/* Loading a partition as its manifest says. `provider/context_format.py` writes those. */
#include <string.h>

#include "loader/loader.h"

/* The first thing that keeps this CPU from running a target's code, or NULL. */
static const char *read_lack(Reader *reader) {
  const char *architecture = read_text(reader);
  const char *lack = strcmp(architecture, tvm_ep_architecture()) == 0 ? NULL : architecture;
  for (size_t left = read_count(reader); left > 0; left--) {
    const char *feature = read_text(reader);
    if (!lack && !tvm_ep_has_feature(feature)) lack = feature;
  }
  return lack;
}

static bool load_weights(Archive *archive, Reader *reader, size_t count, Entry *entry,
                         Problem *problem) {
  reader->failed |= read_count(reader) != count;
  for (size_t i = 0; i < count && !reader->failed; i++) {
    Bytes blob;
    if (!archive_blob(archive, read_text(reader), &blob, problem)) return false;
    reader->failed |= read_number(reader, SIZE_MAX) != blob.size;
    entry->weights[i] = blob.data;
  }
  return true;
}

static bool load_variants(Archive *archive, Reader reader, Manifest *manifest, Problem *problem) {
  size_t count = read_number(&reader, MOST_VARIANTS);
  while (manifest->count < count && !reader.failed) {
    const Image *image = archive_image(archive, read_text(&reader), problem);
    if (!image) return false;
    Entry *entry = entry_read(read_bytes(&reader), image);
    if (!entry) break;
    manifest->entries[manifest->count++] = entry;
    size_t stored_weights = manifest->late_count ? 0 : entry->weight_count;
    if (!load_weights(archive, &reader, stored_weights, entry, problem)) return false;
  }
  bool is_whole = count > 0 && manifest->count == count && !reader.failed;
  return is_whole || complain(problem, "it is malformed: its code cannot be read");
}

bool manifest_load(Archive *archive, const char *name, int64_t target, Manifest *manifest,
                   Problem *problem) {
  *manifest = (Manifest){0};
  Reader reader = {0};
  if (archive->version > 1 && !archive_blob(archive, name, &reader.rest, problem)) return false;
  size_t abi = read_number(&reader, SIZE_MAX);
  if (abi != ABI) {
    manifest->is_stale = true;
    return complain(problem,
                    "another release of tvm_ep made its code (format %zu and ABI %zu, "
                    "where this library has ABI %d); compile it again with `tvm-ep compile "
                    "MODEL_ctx.onnx -o DIR`, which does not need the original model",
                    archive->version, abi, ABI);
  }
  manifest->needs_python = read_text(&reader);
  manifest->late_count = read_number(&reader, INT32_MAX);
  reader.failed |= manifest->late_count > 0 && !*manifest->needs_python;
  manifest->packed_weights = (Reader){read_bytes(&reader)};

  const char *lack = NULL; /* the best target comes first */
  for (size_t count = read_count(&reader); manifest->target < count; manifest->target++) {
    const char *lack_of_this = read_lack(&reader);
    Bytes variants = read_bytes(&reader);
    if (target != ANY_TARGET && (size_t)target != manifest->target) continue;
    if (!(lack = lack_of_this))
      return load_variants(archive, (Reader){variants}, manifest, problem);
  }
  if (reader.failed || !lack) return complain(problem, "it is malformed: it lists no code");
  manifest->is_stale = true;
  return complain(problem, "its code needs %s, which this CPU lacks; add this CPU with "
                           "`tvm-ep compile MODEL.onnx -o DIR --target CPU`", lack);
}
