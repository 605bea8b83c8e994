/* The copy of ORT that this thread is serving, and the errors that we give it. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "plugin/plugin.h"

THREAD_LOCAL void **ort_api;

void **ort_switch(void **api) {
  void **before = ort_api;
  ort_api = api;
  return before;
}

EXPORT void **tvm_ep_ort_api(void) { return ort_api; }

/* One of ORT's functions by its name, for Python. NULL if ort_functions.h does not list it. */
EXPORT void *tvm_ep_ort_function(const char *name) {
#define ORT_FUNCTION(table, function, slot) \
  if (strcmp(name, #function) == 0) return TABLE_OF_##table[slot];
#include "plugin/ort_functions.h"
#undef ORT_FUNCTION
  return NULL;
}

OrtStatus *failure(int code, const char *format, ...) {
  char text[8192];
  int start = snprintf(text, sizeof text, "[tvm_ep] ");
  va_list values;
  va_start(values, format);
  vsnprintf(text + start, sizeof text - start, format, values);
  va_end(values);
  return CreateStatus(code, text);
}

OrtStatus *out_of_memory(size_t bytes) {
  return failure(ORT_FAIL, "out of memory: could not allocate %zu bytes", bytes);
}
