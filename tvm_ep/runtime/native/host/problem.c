/* Writing down why something cannot be used. */
#include <stdarg.h>
#include <stdio.h>

#include "host/host.h"

bool complain(Problem *problem, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(problem->text, sizeof problem->text, format, values);
  va_end(values);
  return false;
}
