/* Loading an image, which `compiler/program/linker.py` makes. Its memory is never writable and
 * executable at once, and no file is involved. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "stored.h"

/* Each fixup adds an address to a word: that of an import or, with no name, the image's own. */
static bool fix_up(Reader *reader, Image *image, Problem *problem) {
  for (size_t left = read_count(reader); left > 0; left--) {
    uintptr_t word;
    char *place = image->code + read_number(reader, image->size - sizeof word);
    const char *name = read_text(reader);
    void *address = *name ? tvm_ep_import(name) : image->code;
    if (!address) return complain(problem, "its code needs %s; upgrade tvm_ep", name);
    memcpy(&word, place, sizeof word);
    word += (uintptr_t)address;
    memcpy(place, &word, sizeof word);
  }
  return !reader->failed || complain(problem, "its code is malformed");
}

static bool seal(Image *image, Problem *problem) {
  __builtin___clear_cache(image->code, image->code + image->size);
  if (mprotect(image->code, image->size, PROT_READ | PROT_EXEC) == 0) return true;
  return complain(problem, "the system does not let the code run (%s)", strerror(errno));
}

bool image_load(Bytes stored, Image *image, Problem *problem) {
  Reader reader = {stored};
  Bytes code = read_bytes(&reader);
  if (code.size < sizeof(uintptr_t)) return complain(problem, "its code is malformed");
  char *memory = mmap(NULL, code.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return complain(problem, "there is no memory for the code");

  Image loaded = {memcpy(memory, code.data, code.size), code.size};
  if (!fix_up(&reader, &loaded, problem) || !seal(&loaded, problem)) image_unload(&loaded);
  *image = loaded;
  return image->code;
}

void image_unload(Image *image) {
  if (image->code) munmap(image->code, image->size);
  *image = (Image){0};
}

EXPORT bool tvm_ep_load_image(const char *data, size_t size, Image *image, Problem *problem) {
  return image_load((Bytes){data, size}, image, problem);
}

EXPORT void tvm_ep_unload_image(Image *image) { image_unload(image); }
