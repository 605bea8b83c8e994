/* ORT's plugin entry points, and the factories that they give it. */
#include <stdlib.h>

#include "plugin/plugin.h"

static const char *const NAMES[] = {"tvm", "TvmExecutionProvider"};

typedef struct Factory {
  OrtEpFactory ort;
  struct Factory *next;
  void **api; /* of the copy of ORT that it serves */
  const char *name;
} Factory;

EXPORT const char *tvm_ep_version(void) { return TVM_EP_VERSION; }

static OrtStatus *create_ep(OrtEpFactory *factory, void **hardware, void **metadata, size_t count,
                            void *session_options, void *logger, OrtEp **ep) {
  void **outer = ort_switch(((Factory *)factory)->api);
  OrtStatus *status = create_provider(((Factory *)factory)->name, session_options, logger, ep);
  ort_switch(outer);
  return status;
}

static OrtStatus *get_devices(OrtEpFactory *factory, void **hardware, size_t count, void **devices,
                              size_t room, size_t *used) {
  void **outer = ort_switch(((Factory *)factory)->api);
  OrtStatus *status = NULL;
  size_t cpu = 0;
  while (cpu < count && HardwareDevice_Type(hardware[cpu]) != ORT_HARDWARE_CPU) cpu++;
  bool has_device = cpu < count && room > 0;
  if (has_device) status = CreateEpDevice(factory, hardware[cpu], NULL, NULL, devices);
  *used = has_device && !status;
  ort_switch(outer);
  return status;
}

static OrtStatus *validate_compatibility(OrtEpFactory *factory, void **hardware, size_t count,
                                         const char *info, int *verdict) {
  void **outer = ort_switch(((Factory *)factory)->api);
  OrtStatus *status = judge_compatibility(info ? info : "", verdict);
  ort_switch(outer);
  return status;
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

/* ORT calls through a factory to release a session's provider, even after it has released that
 * factory. So none is ever freed, and a copy of ORT that registers again gets the same ones. */
static Factory *factory_for(void **api, const char *name) {
  static Factory *factories;
  host_lock();
  Factory *factory = factories;
  while (factory && (factory->api != api || factory->name != name)) factory = factory->next;
  if (!factory && (factory = malloc(sizeof *factory))) {
    *factory = (Factory){FACTORY, factories, api, name};
    factories = factory;
  }
  host_unlock();
  return factory;
}

EXPORT OrtStatus *CreateEpFactories(const char *registered_as, const OrtApiBase *base, void *logger,
                                    OrtEpFactory **factories, size_t room, size_t *used) {
  void **api = base->get_api(ORT_API_VERSION);
  void **outer = ort_switch(api ? api : base->get_api(1)); /* the first can make a status */
  OrtStatus *status = NULL;
  if (!api)
    status = failure(ORT_FAIL, "onnxruntime %s is too old: upgrade it", base->get_version());
  for (*used = 0; !status && *used < room && *used < COUNT(NAMES);) {
    Factory *factory = factory_for(api, NAMES[*used]);
    if (factory)
      factories[(*used)++] = &factory->ort;
    else
      status = out_of_memory(sizeof *factory);
  }
  ort_switch(outer);
  return status;
}

EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) { return NULL; }
