/* ORT's plugin entry points, and the factories that they give it. */
#include <stdarg.h>
#include <stdio.h>

#include "plugin.h"

void **ort_api;

EXPORT void **tvm_ep_ort_api(void) { return ort_api; }

EXPORT const char *tvm_ep_version(void) { return TVM_EP_VERSION; }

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

typedef struct {
  OrtEpFactory ort;
  const char *name;
} Factory;

static OrtStatus *create_ep(OrtEpFactory *factory, void **hardware, void **metadata, size_t count,
                            void *session_options, void *logger, OrtEp **ep) {
  return create_provider(((Factory *)factory)->name, session_options, logger, ep);
}

static OrtStatus *get_devices(OrtEpFactory *factory, void **hardware, size_t count, void **devices,
                              size_t room, size_t *used) {
  *used = 0;
  for (size_t i = 0; i < count && room > 0; i++) {
    if (HardwareDevice_Type(hardware[i]) != ORT_HARDWARE_CPU) continue;
    TRY(CreateEpDevice(factory, hardware[i], NULL, NULL, devices));
    *used = 1;
    break;
  }
  return NULL;
}

static const char *get_name(const OrtEpFactory *factory) { return ((Factory *)factory)->name; }
static const char *get_vendor(const OrtEpFactory *factory) { return "tvm_ep"; }
static const char *get_version(const OrtEpFactory *factory) { return TVM_EP_VERSION; }
static uint32_t get_vendor_id(const OrtEpFactory *factory) { return 0; }
static bool is_stream_aware(const OrtEpFactory *factory) { return false; }

static OrtStatus *create_data_transfer(OrtEpFactory *factory, void **transfer) {
  *transfer = NULL; /* our memory is the CPU's */
  return NULL;
}

static const OrtEpFactory FACTORY = {
    .version = ORT_API_VERSION,
    .get_name = get_name,
    .get_vendor = get_vendor,
    .get_devices = get_devices,
    .create_ep = create_ep,
    .release_ep = release_provider,
    .get_vendor_id = get_vendor_id,
    .get_version = get_version,
    .validate_compatibility = validate_compatibility,
    .create_data_transfer = create_data_transfer,
    .is_stream_aware = is_stream_aware,
};

EXPORT OrtStatus *CreateEpFactories(const char *registered_as, const OrtApiBase *base, void *logger,
                                    OrtEpFactory **factories, size_t room, size_t *used) {
  static Factory names[] = {{.name = "tvm"}, {.name = "TvmExecutionProvider"}};

  if (!(ort_api = base->get_api(ORT_API_VERSION))) {
    ort_api = base->get_api(1); /* enough to make a status */
    return failure(ORT_FAIL, "onnxruntime %s is too old: upgrade it", base->get_version());
  }

  for (*used = 0; *used < room && *used < COUNT(names); ++*used) {
    names[*used].ort = FACTORY;
    factories[*used] = &names[*used].ort;
  }
  return NULL;
}

EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) { return NULL; }
