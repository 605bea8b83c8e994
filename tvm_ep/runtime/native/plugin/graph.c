/* Reading ORT's graphs, nodes and options. */
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

OrtStatus *list_of(const void *owner, enum ListKind kind, List *list) {
  /* Each list has two functions, side by side: one for its length, and one for its items. */
  *list = (List){0};
  TRY(TYPED(ort_api[kind], OrtStatus *, const void *, size_t *)(owner, &list->count));
  if (!(list->items = calloc(list->count + 1, sizeof *list->items)))
    return out_of_memory(list->count * sizeof *list->items);
  if (list->count == 0) return NULL;
  return TYPED(ort_api[kind + 1], OrtStatus *, const void *, const void **, size_t)(
      owner, list->items, list->count);
}

static const void *find_attribute(const OrtNode *node, const char *name) {
  const void *attribute = NULL;
  return succeeded(Node_GetAttributeByName(node, name, &attribute)) ? attribute : NULL;
}

char *read_attribute(const OrtNode *node, const char *name, char *(*allocate)(size_t),
                     size_t *size) {
  const void *attribute = find_attribute(node, name);
  *size = 0;
  if (attribute) succeeded(ReadOpAttr(attribute, ORT_STRING, NULL, 0, size)); /* gives the size */
  char *text = allocate(*size + 1);
  if (!text) return NULL;
  if (*size > 0) succeeded(ReadOpAttr(attribute, ORT_STRING, text, *size, &(size_t){0}));
  return text;
}

static char *zeros(size_t count) { return calloc(count, 1); }

char *read_string(const OrtNode *node, const char *name) {
  return read_attribute(node, name, zeros, &(size_t){0});
}

bool read_switch(const OrtNode *node, const char *name) {
  const void *attribute = find_attribute(node, name);
  int64_t value = 1;
  if (attribute) succeeded(ReadOpAttr(attribute, ORT_INT, &value, sizeof value, &(size_t){0}));
  return value;
}

const char *name_of(const void *value_info) {
  const char *name = "";
  if (value_info) succeeded(GetValueInfoName(value_info, &name));
  return name;
}

int element_type_of(const void *value_info) {
  const void *type = NULL, *tensor = NULL;
  int element = 0;
  if (succeeded(GetValueInfoTypeInfo(value_info, &type)) && type &&
      succeeded(CastTypeInfoToTensorInfo(type, &tensor)) && tensor)
    succeeded(GetTensorElementType(tensor, &element));
  return element;
}

bool is_our_context(const OrtNode *node) {
  const char *type, *domain;
  if (!succeeded(Node_GetOperatorType(node, &type)) || strcmp(type, "EPContext") != 0) return false;
  if (!succeeded(Node_GetDomain(node, &domain)) || strcmp(domain, "com.microsoft")) return false;
  char *source = read_string(node, "source");
  bool is_ours = source && (!strcmp(source, "tvm") || !strcmp(source, "TvmExecutionProvider"));
  free(source);
  return is_ours;
}

/* ORT has no getter for overrides, but options refuse to be given the same name again. They only
 * note the value's address, so it need not outlive this call. */
bool is_overridden(void *options, const char *name) {
  enum { UINT8_ELEMENTS = 2 };
  void *cpu = NULL, *probe = NULL;
  char byte = 0;
  bool is_refused =
      succeeded(CreateCpuMemoryInfo(ORT_DEVICE_ALLOCATOR, 0, &cpu)) &&
      succeeded(CreateTensorWithDataAsOrtValue(cpu, &byte, 1, NULL, 0, UINT8_ELEMENTS, &probe)) &&
      !succeeded(AddInitializer(options, name, probe));
  if (probe) ReleaseValue(probe);
  if (cpu) ReleaseMemoryInfo(cpu);
  return is_refused;
}
