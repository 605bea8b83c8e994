/* Calling Python, in a process that has imported tvm_ep. Python lends us the few functions of its
 * C API that this takes, so that the library needs no Python elsewhere.
 *
 * A ctypes callback would not do: it swallows what a signal handler raises as the call begins. */
#include <string.h>

#include "plugin/plugin.h"

typedef struct PyObject PyObject;

/* As `_Hooks` in shim.py. */
typedef struct {
  int (*take_gil)(void);
  void (*release_gil)(int);
  PyObject *(*call)(PyObject *, const char *format, ...);
  void *(*as_address)(PyObject *);
  void (*drop)(PyObject *);
  void (*fetch_error)(PyObject **, PyObject **, PyObject **);
  void (*normalise_error)(PyObject **, PyObject **, PyObject **);
  void (*clear_error)(void);
  PyObject *create;  /* (name, session options, native provider) -> the function that answers */
  PyObject *explain; /* (exception) -> status */
} Hooks;

/* Cleared as Python exits, after which no Python object may be touched. */
static _Atomic(const Hooks *) hooks;

EXPORT void tvm_ep_attach(const Hooks *given) { hooks = given; }

bool python_is_attached(void) { return hooks; }

static OrtStatus *take_status(const Hooks *python, PyObject *result) {
  OrtStatus *status = python->as_address(result);
  python->drop(result);
  return status;
}

static OrtStatus *explain_exception(const Hooks *python) {
  PyObject *parts[3]; /* its type, itself and its traceback */
  python->fetch_error(parts, parts + 1, parts + 2);
  python->normalise_error(parts, parts + 1, parts + 2);
  PyObject *status = python->call(python->explain, "(O)", parts[1]);
  python->clear_error(); /* of a second signal */
  for (size_t i = 0; i < COUNT(parts); i++) python->drop(parts[i]);
  return status ? take_status(python, status) : failure(ORT_FAIL, "it was interrupted");
}

OrtStatus *python_create(Provider *provider, void *session_options) {
  const Hooks *python = hooks;
  if (!python) return NULL;
  int gil = python->take_gil();
  provider->python = python->call(python->create, "sLL", provider->name,
                                  (long long)session_options, (long long)provider);
  OrtStatus *status = provider->python ? NULL : explain_exception(python);
  python->release_gil(gil);
  return status;
}

OrtStatus *call_python(Provider *provider, enum Method method, const int64_t *args, int count) {
  const Hooks *python = hooks;
  if (!python) return failure(ORT_FAIL, "Python is exiting");
  long long all[5] = {0};
  memcpy(all, args, count * sizeof *args);
  char format[] = "iLLLLL";
  format[1 + count] = '\0';

  int gil = python->take_gil();
  PyObject *result =
      python->call(provider->python, format, method, all[0], all[1], all[2], all[3], all[4]);
  OrtStatus *status = result ? take_status(python, result) : explain_exception(python);
  python->release_gil(gil);
  return status;
}

void python_release(Provider *provider) {
  const Hooks *python = hooks;
  if (!python || !provider->python) return;
  int gil = python->take_gil();
  python->drop(provider->python);
  python->release_gil(gil);
}
