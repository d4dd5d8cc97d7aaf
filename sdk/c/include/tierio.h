/* The C client of a tierio node. Link with -ltierio.
 *
 * A call returns TIERIO_OK or an error, whose cause is in tierio_last_error(). A miss is not an
 * error. A call on `count` keys writes one result for each, in their order. Later releases may add
 * errors.
 *
 * Handles may be shared between threads and closed in any order. All but queues work on in a
 * forked child. */
#ifndef TIERIO_H
#define TIERIO_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    TIERIO_OK = 0,
    TIERIO_INVALID = 1,          /* An argument makes no sense. Nothing has changed. */
    TIERIO_TOO_LARGE = 2,        /* A key, value, name or batch is past its limit. Likewise. */
    TIERIO_BUFFER_TOO_SMALL = 3, /* A value does not fit its buffer. */
    TIERIO_UNAVAILABLE = 4,      /* No node answers. A later call tries again. */
    TIERIO_DISK = 5,             /* The node's disk did not take what had to be written. */
    TIERIO_INTERNAL = 6,         /* A bug in this library. */
    TIERIO_FILE = 7,             /* A file could not be opened, read or written. */
    TIERIO_DEVICE = 8            /* An accelerator or its driver failed. */
};

/* The result of a key without a value, where one with a value has a length. */
#define TIERIO_MISS (-1)

/* The results of a put. */
enum {
    TIERIO_NO_ROOM = 0, /* All that could make room is pinned, in use, or the key's own chain. */
    TIERIO_STORED = 1,
    TIERIO_PRESENT = 2 /* The put was TIERIO_IF_ABSENT, and the key had a value. */
};

#define TIERIO_NO_QUOTA UINT64_MAX

typedef struct tierio_node tierio_node;
typedef struct tierio_kv tierio_kv;
typedef struct tierio_queue tierio_queue;
typedef struct tierio_file tierio_file;
typedef struct tierio_memory tierio_memory;

/* From 1 to 4096 bytes of any kind. */
typedef struct tierio_key {
    const void *data;
    size_t len;
} tierio_key;

/* One value, or room for one, in any number of parts. */
typedef struct tierio_buffer {
    const struct iovec *parts;
    size_t count;
} tierio_buffer;

/* Options are zero by default, and later releases may add more at the end. So start from
 * `tierio_options options = {sizeof options};`. NULL is all defaults. */
#define TIERIO_NO_START 1u /* Fail if no node is running, instead of starting one. */
typedef struct tierio_options {
    size_t size;
    const char *cache_dir; /* Names the node. By default, the one that `tierio` would use. */
    const char *config;    /* A file of settings. */
    const char *program;   /* The `tierio` program. By default it is looked for on PATH. */
    uint32_t timeout_ms;   /* How long a silent node is waited for. 60 s by default. */
    uint32_t flags;
} tierio_options;

#define TIERIO_IF_ABSENT 1u /* A key that has a value keeps it, and nothing is copied. */
#define TIERIO_NO_CHAIN 2u  /* The keys are unrelated, and not a prefix chain in order. */
typedef struct tierio_put_options {
    size_t size;
    tierio_key after; /* The key that the chain continues from. */
    uint64_t ttl_ms;
    uint64_t flags;
} tierio_put_options;

/* The cause of this thread's last error. It is good until the thread's next call. */
const char *tierio_last_error(void);

int tierio_connect(const tierio_options *options, tierio_node **node);
void tierio_disconnect(tierio_node *node);

int tierio_kv_open(const tierio_node *node, const char *name, tierio_kv **kv);
/* For keys that always stand for the same bytes, as hashes of their content do. In a pool, a hit on
 * the node itself then asks no other node. */
int tierio_kv_open_immutable(const tierio_node *node, const char *name, tierio_kv **kv);
void tierio_kv_close(tierio_kv *kv);

/* Each put is atomic, and visible to all by the time this returns. */
int tierio_kv_put(const tierio_kv *kv, const tierio_key *keys, const tierio_buffer *values,
                  size_t count, const tierio_put_options *options, int64_t *results);

/* Gives the bytes copied, or TIERIO_MISS. With `offsets` NULL it copies whole values, and none if
 * any buffer is too small. Otherwise it fills each buffer from its offset in the value on, as far
 * as the value goes. */
int tierio_kv_get(const tierio_kv *kv, const tierio_key *keys, const tierio_buffer *buffers,
                  const size_t *offsets, size_t count, int64_t *lengths);

/* The same, but values on the disk or in the pool do not pass through the node's memory. The
 * buffer of a key that misses may have been written to. */
int tierio_kv_get_direct(const tierio_kv *kv, const tierio_key *keys, const tierio_buffer *buffers,
                         const size_t *offsets, size_t count, int64_t *lengths);

/* These two hold the keys that they find for a few seconds, so that they are still there to get. */
int tierio_kv_lookup(const tierio_kv *kv, const tierio_key *keys, size_t count, int64_t *lengths);
int tierio_kv_longest_prefix(const tierio_kv *kv, const tierio_key *keys, size_t count,
                             size_t *found);

/* These three give 1 for a key that they applied to, and 0 for any other. A pin keeps a key from
 * eviction until as many unpins, or until the client or the node ends. */
int tierio_kv_delete(const tierio_kv *kv, const tierio_key *keys, size_t count, int64_t *results);
int tierio_kv_pin(const tierio_kv *kv, const tierio_key *keys, size_t count, int64_t *results);
int tierio_kv_unpin(const tierio_kv *kv, const tierio_key *keys, size_t count, int64_t *results);

/* Deletes every key of the namespace, on every node of the pool. */
int tierio_kv_clear(const tierio_kv *kv);

/* Limits the bytes of the namespace's values. The node remembers it. */
int tierio_kv_set_quota(const tierio_kv *kv, uint64_t bytes);

/* Waits until all that the node has taken so far is written to its disk and synced. */
int tierio_kv_flush(const tierio_kv *kv);

/* Direct storage for files, in a mount or anywhere else. A file in a mount finds its node by
 * itself. From a disk, a page is not copied if its address and its offset in the file are equal
 * modulo 4096. */
#define TIERIO_CREATE 1u /* For writing, in place of any file that is there. */
int tierio_file_open(const char *path, uint32_t flags, tierio_file **file);

/* When it was opened for reading, or as far as it has been written. */
uint64_t tierio_file_size(const tierio_file *file);

/* Fills each buffer from its offset on, as far as the file goes, and gives those lengths. After an
 * error the buffers may hold anything. */
int tierio_file_read(const tierio_file *file, const tierio_buffer *buffers, const uint64_t *offsets,
                     size_t count, int64_t *lengths);
int tierio_file_write(const tierio_file *file, const tierio_buffer *buffers,
                      const uint64_t *offsets, size_t count);

/* A mount publishes what has been written at a sync or a close, and not at a discard. The last two
 * wait for the file's submitted writes, and free it whatever they return. */
int tierio_file_sync(const tierio_file *file);
int tierio_file_close(tierio_file *file);
int tierio_file_discard(tierio_file *file);

/* Memory that the pool's bytes land in with no copy, in direct reads and gets into any part of it.
 * Make a few large ones and keep them. `fd` is a dma-buf, or a memfd that is sealed against
 * shrinking, and is copied. */
int tierio_memory_allocate(size_t len, tierio_memory **memory);
int tierio_memory_import(int fd, tierio_memory **memory);
struct iovec tierio_memory_bytes(const tierio_memory *memory);
void tierio_memory_free(tierio_memory *memory);

/* As their namesakes, with buffers on one NVIDIA GPU. A call comes after the work that is queued on
 * `stream`, and its copies are complete when it returns. `stream` is NULL or a cudaStream_t of the
 * GPU's primary context, which is the CUDA runtime's. */
int tierio_cuda_file_read(const tierio_file *file, const tierio_buffer *buffers,
                          const uint64_t *offsets, size_t count, int64_t *lengths, void *stream);
int tierio_cuda_file_write(const tierio_file *file, const tierio_buffer *buffers,
                           const uint64_t *offsets, size_t count, void *stream);
int tierio_cuda_kv_put(const tierio_kv *kv, const tierio_key *keys, const tierio_buffer *values,
                       size_t count, const tierio_put_options *options, int64_t *results,
                       void *stream);
int tierio_cuda_kv_get(const tierio_kv *kv, const tierio_key *keys, const tierio_buffer *buffers,
                       const size_t *offsets, size_t count, int64_t *lengths, void *stream);
int tierio_cuda_kv_get_direct(const tierio_kv *kv, const tierio_key *keys,
                              const tierio_buffer *buffers, const size_t *offsets, size_t count,
                              int64_t *lengths, void *stream);

/* A queue runs calls on 1 to 256 threads of its own, starting them in order. Keys, options and
 * the lists of buffers are copied as a call is submitted. The buffers' bytes and the results must
 * stay in place until its completion has been polled. Closing a queue waits for its calls. */
typedef struct tierio_completion {
    uint64_t ticket;
    int32_t status;  /* What the blocking call would have returned. */
    char error[500]; /* The cause, if that is an error. */
} tierio_completion;

int tierio_queue_open(size_t threads, tierio_queue **queue);
void tierio_queue_close(tierio_queue *queue);

/* An eventfd that is readable while completions wait. It belongs to the queue. */
int tierio_queue_fd(const tierio_queue *queue);

/* Takes up to `most` completions, waiting up to `timeout_ms` for the first, or for ever if that is
 * negative. */
int tierio_queue_poll(const tierio_queue *queue, tierio_completion *completions, size_t most,
                      int timeout_ms, size_t *count);

int tierio_submit_put(const tierio_queue *queue, const tierio_kv *kv, const tierio_key *keys,
                      const tierio_buffer *values, size_t count, const tierio_put_options *options,
                      int64_t *results, uint64_t *ticket);
int tierio_submit_get(const tierio_queue *queue, const tierio_kv *kv, const tierio_key *keys,
                      const tierio_buffer *buffers, const size_t *offsets, size_t count,
                      int64_t *lengths, uint64_t *ticket);
int tierio_submit_get_direct(const tierio_queue *queue, const tierio_kv *kv, const tierio_key *keys,
                             const tierio_buffer *buffers, const size_t *offsets, size_t count,
                             int64_t *lengths, uint64_t *ticket);
int tierio_submit_read(const tierio_queue *queue, const tierio_file *file,
                       const tierio_buffer *buffers, const uint64_t *offsets, size_t count,
                       int64_t *lengths, uint64_t *ticket);
int tierio_submit_write(const tierio_queue *queue, const tierio_file *file,
                        const tierio_buffer *buffers, const uint64_t *offsets, size_t count,
                        uint64_t *ticket);
int tierio_submit_lookup(const tierio_queue *queue, const tierio_kv *kv, const tierio_key *keys,
                         size_t count, int64_t *lengths, uint64_t *ticket);
int tierio_submit_longest_prefix(const tierio_queue *queue, const tierio_kv *kv,
                                 const tierio_key *keys, size_t count, size_t *found,
                                 uint64_t *ticket);
int tierio_submit_delete(const tierio_queue *queue, const tierio_kv *kv, const tierio_key *keys,
                         size_t count, int64_t *results, uint64_t *ticket);
/* It starts once all calls before it have finished, and so covers them. */
int tierio_submit_flush(const tierio_queue *queue, const tierio_kv *kv, uint64_t *ticket);

#ifdef __cplusplus
}
#endif

#endif
