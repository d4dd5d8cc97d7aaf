/* A stand-in for libcufile, which reads with O_DIRECT into the stand-in GPUs. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "soft.h"

enum {
    DRIVER_NOT_INITIALIZED = 5001,
    IO_NOT_SUPPORTED = 5008,
    POINTER_INVALID = 5012,
    DIO_NOT_SET = 5020,
    DRIVER_ALREADY_OPEN = 5026,
};
enum { ALLOW_COMPAT_MODE = 1, NVME_SUPPORTED = 4, OPAQUE_FD = 1, PAGE = 4096 };

typedef struct Status {
    int error, cuda_error;
} Status;

typedef struct Properties {
    unsigned major_version, minor_version;
    size_t poll_threshold, max_direct_io;
    unsigned status_flags, control_flags, others[6];
} Properties;

typedef struct Description {
    int type;
    union {
        int fd;
        void *handle;
    };
    const void *operations;
} Description;

static bool is_open, allows_compatibility = true;

static bool has_gpudirect(void) { return !getenv("SOFT_CUFILE_NO_GPUDIRECT"); }

Status cuFileSetParameterBool(int parameter, bool value) {
    if (is_open) return (Status){DRIVER_ALREADY_OPEN, 0};
    if (parameter == ALLOW_COMPAT_MODE) allows_compatibility = value;
    return (Status){0, 0};
}

Status cuFileDriverOpen(void) {
    if (soft_cuda_is_failing(__func__) || !(has_gpudirect() || allows_compatibility))
        return (Status){DRIVER_NOT_INITIALIZED, 0};
    is_open = true;
    return (Status){0, 0};
}

Status cuFileDriverGetProperties(Properties *properties) {
    *properties = (Properties){
        .status_flags = has_gpudirect() << NVME_SUPPORTED,
        .control_flags = allows_compatibility << ALLOW_COMPAT_MODE,
    };
    return (Status){is_open ? 0 : DRIVER_NOT_INITIALIZED, 0};
}

Status cuFileHandleRegister(int **handle, Description *file) {
    if (soft_cuda_is_failing(__func__) || file->type != OPAQUE_FD || file->operations)
        return (Status){IO_NOT_SUPPORTED, 0};
    if (!(fcntl(file->fd, F_GETFL) & O_DIRECT)) return (Status){DIO_NOT_SET, 0};
    *handle = malloc(sizeof **handle);
    **handle = file->fd;
    return (Status){0, 0};
}

void cuFileHandleDeregister(int *handle) {
    soft_cuda_is_failing(__func__);
    free(handle);
}

/* One that fails leaves rubbish behind. */
ssize_t cuFileRead(int *handle, void *base, size_t len, off_t offset, off_t base_offset) {
    char *to = soft_cuda_bytes((Address)base + base_offset, len);
    if (!to) return -POINTER_INVALID;
    if (soft_cuda_is_failing(__func__)) return memset(to, 0xee, len), -1;
    size_t lead = offset % PAGE, room = (lead + len + PAGE - 1) / PAGE * PAGE;
    char *pages = aligned_alloc(PAGE, room);
    ssize_t got = pread(*handle, pages, room, offset - lead);
    if (got >= 0) {
        got = (size_t)got < lead ? 0 : (size_t)got - lead < len ? got - lead : len;
        memcpy(to, pages + lead, got);
    }
    free(pages);
    return got;
}
