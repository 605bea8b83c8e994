/* Loading a partition as its manifest says. `provider/context_format.py` writes those. */
#include <string.h>

#include "stored.h"

/* The first thing that keeps this CPU from running a target's code, or NULL. */
static const char *read_lack(Reader *reader) {
  const char *architecture = read_text(reader);
  const char *lack = strcmp(architecture, ARCHITECTURE) == 0 ? NULL : architecture;
  for (size_t left = read_count(reader); left > 0; left--) {
    const char *feature = read_text(reader);
    if (!lack && !tvm_ep_has_feature(feature)) lack = feature;
  }
  return lack;
}

static bool load_weights(Archive *archive, Reader *reader, Entry *entry, Problem *problem) {
  reader->failed |= read_count(reader) != entry->weight_count;
  for (size_t i = 0; i < entry->weight_count && !reader->failed; i++) {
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
    if (!load_weights(archive, &reader, entry, problem)) return false;
  }
  bool is_whole = count > 0 && manifest->count == count && !reader.failed;
  return is_whole || complain(problem, "it is malformed: its code cannot be read");
}

bool manifest_load(Archive *archive, const char *name, Manifest *manifest, Problem *problem) {
  *manifest = (Manifest){0};
  Reader reader = {0};
  if (!archive_blob(archive, name, &reader.rest, problem)) return false;
  size_t abi = read_number(&reader, SIZE_MAX);
  if (abi != ABI)
    return complain(problem, "its code is for ABI %zu, and this library has ABI %d; compile it "
                             "again with `tvm-ep compile MODEL_ctx.onnx -o DIR`, which does not "
                             "need the original model", abi, ABI);
  const char *needs_python = read_text(&reader), *lack = NULL;
  if (*needs_python) return complain(problem, "%s", needs_python);
  manifest->packed_weights = (Reader){read_bytes(&reader)};

  /* The best target comes first. */
  for (size_t count = read_count(&reader); manifest->target < count; manifest->target++) {
    lack = read_lack(&reader);
    Bytes variants = read_bytes(&reader);
    if (!lack) return load_variants(archive, (Reader){variants}, manifest, problem);
  }
  if (reader.failed || !lack) return complain(problem, "it is malformed: it lists no code");
  return complain(problem, "its code needs %s, which this CPU lacks; add this CPU with "
                           "`tvm-ep compile MODEL.onnx -o DIR --target CPU`", lack);
}
