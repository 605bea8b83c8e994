/* What the Windows files share. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#define NOGDI
#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0A00 /* Windows 10, as ORT needs */
#include <windows.h>

#include "host/host.h"

/* The system's words for its last error on this thread. */
Problem last_error(void);

/* A UTF-8 path as Windows takes it, for the caller to free. NULL on failure. */
wchar_t *wide_path(const char *path);
