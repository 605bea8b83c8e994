/* Reading ORT's graphs and nodes. */
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

OrtStatus *list_of(const void *owner, enum ListKind kind, List *list) {
  /* Each list has two functions, side by side: one for its length, and one for its items. */
  *list = (List){0};
  TRY(ORT_CALL(kind, const void *, size_t *)(owner, &list->count));
  if (!(list->items = calloc(list->count + 1, sizeof *list->items)))
    return out_of_memory(list->count * sizeof *list->items);
  if (list->count == 0) return NULL;
  return ORT_CALL(kind + 1, const void *, const void **, size_t)(owner, list->items, list->count);
}

static const void *find_attribute(const OrtNode *node, const char *name) {
  const void *attribute = NULL;
  return succeeded(Node_GetAttributeByName(node, name, &attribute)) ? attribute : NULL;
}

char *read_string(const OrtNode *node, const char *name, size_t *size) {
  const void *attribute = find_attribute(node, name);
  *size = 0;
  if (attribute) succeeded(ReadOpAttr(attribute, ORT_STRING, NULL, 0, size)); /* gives the size */
  char *text = aligned_alloc(ALIGNMENT, (*size / ALIGNMENT + 1) * ALIGNMENT);
  if (!text) return NULL;
  if (*size > 0 && !succeeded(ReadOpAttr(attribute, ORT_STRING, text, *size, size))) *size = 0;
  text[*size] = '\0';
  return text;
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
  char *source = read_string(node, "source", &(size_t){0});
  bool is_ours = source && (!strcmp(source, "tvm") || !strcmp(source, "TvmExecutionProvider"));
  free(source);
  return is_ours;
}
