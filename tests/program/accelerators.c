/* A CUDA program, for accelerators.rs. It runs on tools/soft-cuda and on a real driver. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tierio.h>

#define CHECK(condition)                                                                 \
    if (!(condition)) {                                                                  \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, tierio_last_error()); \
        exit(1);                                                                         \
    }

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *);
int cuMemAlloc_v2(char **, size_t), cuMemHostRegister_v2(void *, size_t, unsigned);
int cuMemcpyHtoDAsync_v2(char *, const void *, size_t, void *);
int cuMemcpyDtoH_v2(void *, const char *, size_t);
__attribute__((weak)) void soft_cuda_fail(const char *function, long nth);
__attribute__((weak)) long soft_cuda_count(const char *what);

enum { MIB = 1 << 20, FILE_BYTES = 21 * MIB + 5, ROOM = 22 * MIB, STAGING = 64 * MIB };

static _Alignas(4096) char zeros[ROOM];
static char expected[FILE_BYTES], seen[ROOM], *on_gpu;
static void *stream;
static tierio_file *file;
static struct iovec parts[3];
static const tierio_buffer buffers[] = {{parts, 2}, {parts + 2, 1}};
static int64_t lengths[2];

static void set_up(void) {
    void *context;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));
    CHECK(!cuStreamCreate(&stream, 1) && !cuMemAlloc_v2(&on_gpu, ROOM));
    CHECK(!cuMemHostRegister_v2(zeros, ROOM, 0));
    parts[0] = (struct iovec){on_gpu, 1001};
    parts[1] = (struct iovec){on_gpu + 1001, MIB - 1001};
    parts[2] = (struct iovec){on_gpu + MIB, ROOM - MIB};
    FILE *origin = fopen("origin/data", "rb");
    CHECK(origin && fread(expected, 1, FILE_BYTES, origin) == FILE_BYTES);
    CHECK(tierio_file_open("mnt/data", 0, &file) == TIERIO_OK);
}

/* It is still pending at the next call, and would wipe out what that brings if it came later. */
static void start_clearing(void) { CHECK(!cuMemcpyHtoDAsync_v2(on_gpu, zeros, ROOM, stream)); }

static int gpu_has(size_t offset, size_t len) {
    CHECK(!cuStreamSynchronize(stream) && !cuMemcpyDtoH_v2(seen, on_gpu, ROOM));
    return !memcmp(seen, expected + offset, len) && !memcmp(seen + len, zeros, ROOM - len);
}

static int try_to_read(void) {
    return tierio_cuda_file_read(file, buffers, (uint64_t[]){1, MIB + 1}, 2, lengths, stream);
}

static void read_file(const char *failing) {
    start_clearing();
    if (failing) soft_cuda_fail(failing, 1);
    CHECK(try_to_read() == TIERIO_OK && lengths[0] == MIB && lengths[1] == FILE_BYTES - MIB - 1);
    CHECK(gpu_has(1, FILE_BYTES - 1));
    CHECK(!failing || soft_cuda_count(failing) > 0);
}

static void use_every_function(void) {
    read_file(NULL);
    tierio_file *copy;
    const struct iovec filled = {on_gpu, FILE_BYTES - 1}, on_host = {seen, 8};
    CHECK(tierio_file_open("copy", TIERIO_CREATE, &copy) == TIERIO_OK);
    CHECK(!tierio_cuda_file_write(copy, &(tierio_buffer){&filled, 1}, (uint64_t[]){0}, 1, NULL));
    CHECK(tierio_file_close(copy) == TIERIO_OK);

    tierio_node *node;
    tierio_kv *kv;
    const tierio_key keys[] = {{"key", 3}, {"none", 4}};
    CHECK(!tierio_connect(NULL, &node) && !tierio_kv_open(node, "model", &kv));
    CHECK(!tierio_cuda_kv_put(kv, keys, buffers, 1, NULL, lengths, stream));
    CHECK(lengths[0] == TIERIO_STORED);
    start_clearing();
    CHECK(!tierio_cuda_kv_get(kv, keys, buffers, NULL, 2, lengths, stream));
    CHECK(lengths[0] == MIB && lengths[1] == TIERIO_MISS && gpu_has(1, MIB));
    start_clearing();
    CHECK(!tierio_cuda_kv_get_direct(kv, keys, buffers, (size_t[]){9}, 1, lengths, stream));
    CHECK(lengths[0] == MIB - 9 && gpu_has(10, MIB - 9));
    int status = tierio_cuda_kv_get(kv, keys, &(tierio_buffer){&on_host, 1}, NULL, 1, lengths, NULL);
    CHECK(status == TIERIO_INVALID && strstr(tierio_last_error(), "are not on a GPU"));
}

/* More often than there are double buffers, so that a call would hang if one were lost. */
static void outlive_failures(const char *function) {
    for (int round = 0; round < 3; round++) {
        soft_cuda_fail(function, 1);
        CHECK(try_to_read() == TIERIO_DEVICE && strstr(tierio_last_error(), "an injected fault"));
        CHECK(!strncmp(tierio_last_error(), function, strcspn(function, "_")));
        CHECK(soft_cuda_count("copies in flight") == 0 && soft_cuda_count("contexts pushed") == 1);
    }
    read_file(NULL);
    CHECK(soft_cuda_count("pinned bytes") == ROOM + STAGING);
}

int main(int count, char **arguments) {
    const char *scenario = arguments[1], *function = count > 2 ? arguments[2] : NULL;
    set_up();
    if (!strcmp(scenario, "read-after-opening-cufile")) {
        uint64_t (*open_cufile)(void) = dlsym(dlopen("libcufile.so.0", RTLD_NOW), "cuFileDriverOpen");
        CHECK(open_cufile && open_cufile() == 0);
    }
    if (!strcmp(scenario, "every-function")) use_every_function();
    else if (!strcmp(scenario, "fail")) outlive_failures(function);
    else read_file(function);
    return 0;
}
