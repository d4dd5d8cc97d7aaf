/* The parts of cuda.h and cufile.h that the stand-ins need. */
#ifndef SOFT_H
#define SOFT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    NOT_INITIALIZED = 3,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_ADDRESS = 700,
};

typedef unsigned long long Address;

/* Whether this call of `function` is one that a test wants to fail. Each call is counted. */
bool soft_cuda_is_failing(const char *function);

/* The bytes behind a range of the current context's GPU, or NULL if it has no such range. */
char *soft_cuda_bytes(Address address, size_t len);

#endif
