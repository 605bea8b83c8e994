/* Loading an image, which `compiler/program/linker.py` makes. Its memory is never writable and
 * executable at once, and no disk is involved. */
#include <string.h>

#include "loader/loader.h"

/* Each fixup adds an address to a word: that of an import or, with no name, the image's own. */
static bool fix_up(Reader *reader, size_t count, Image *image, Problem *problem) {
  for (size_t i = 0; i < count; i++) {
    uintptr_t word;
    char *place = image->code + read_number(reader, image->size - sizeof word);
    const char *name = read_text(reader);
    void *address = image->code;
    if (*name) {
      const Import *import = tvm_ep_import(name);
      if (!import) return complain(problem, "its code needs %s; upgrade tvm_ep", name);
      char *room = image->code + image->size + i * BRIDGE_BYTES;
      address = host_bridge(room, import->function, import->signature);
    }
    memcpy(&word, place, sizeof word);
    word += (uintptr_t)address;
    memcpy(place, &word, sizeof word);
  }
  return !reader->failed || complain(problem, "its code is malformed");
}

bool image_load(Bytes stored, Image *image, Problem *problem) {
  Reader reader = {stored};
  Bytes code = read_bytes(&reader);
  size_t fixups = read_count(&reader), allocated = code.size + fixups * BRIDGE_BYTES;
  if (code.size < sizeof(uintptr_t)) return complain(problem, "its code is malformed");
  char *pages = tvm_ep_allocate_pages(allocated);
  if (!pages) return complain(problem, "there is no memory for the code");

  Image loaded = {memcpy(pages, code.data, code.size), code.size, allocated};
  if (!fix_up(&reader, fixups, &loaded, problem) || !host_seal_code(pages, allocated, problem))
    image_unload(&loaded);
  *image = loaded;
  return image->code;
}

void image_unload(Image *image) {
  if (image->code) tvm_ep_free_pages(image->code, image->allocated);
  *image = (Image){0};
}

EXPORT bool tvm_ep_load_image(const char *data, size_t size, Image *image, Problem *problem) {
  return image_load((Bytes){data, size}, image, problem);
}

EXPORT void tvm_ep_unload_image(Image *image) { image_unload(image); }
