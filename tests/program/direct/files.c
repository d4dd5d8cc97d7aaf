#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <tierio.h>

#define CHECK(condition)                                                                 \
    if (!(condition)) {                                                                  \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, tierio_last_error()); \
        exit(1);                                                                         \
    }

static const struct iovec words[] = {{"hello", 5}, {", ", 2}, {"world", 5}};
static const tierio_buffer text[] = {{words, 2}, {words + 2, 1}};
static const uint64_t offsets[] = {0, 7};

static void finish(tierio_queue *queue, uint64_t ticket) {
    tierio_completion done;
    size_t count;
    CHECK(!tierio_queue_poll(queue, &done, 1, -1, &count) && done.ticket == ticket && !done.status);
}

static void writes(tierio_queue *queue) {
    tierio_file *file;
    uint64_t ticket;
    CHECK(!tierio_file_open("mnt/kept", TIERIO_CREATE, &file));
    CHECK(!tierio_file_write(file, text, offsets, 1) && !tierio_file_sync(file));
    CHECK(!tierio_submit_write(queue, file, text + 1, offsets + 1, 1, &ticket));
    CHECK(!tierio_file_close(file));
    finish(queue, ticket);

    CHECK(!tierio_file_open("mnt/dropped", TIERIO_CREATE, &file));
    CHECK(!tierio_file_write(file, text, offsets, 2) && !tierio_file_discard(file));
}

static void reads(tierio_queue *queue, tierio_memory *memory) {
    char *bytes = tierio_memory_bytes(memory).iov_base;
    const struct iovec room[] = {{bytes, 5}, {bytes + 5, 100}};
    const tierio_buffer buffers[] = {{room, 1}, {room + 1, 1}};
    tierio_file *file;
    int64_t lengths[2];
    uint64_t ticket;
    CHECK(!tierio_file_open("mnt/kept", 0, &file) && tierio_file_size(file) == 12);
    CHECK(!tierio_file_read(file, buffers, offsets, 2, lengths));
    CHECK(lengths[0] == 5 && lengths[1] == 5 && !strcmp(bytes, "helloworld"));
    CHECK(!tierio_submit_read(queue, file, buffers, offsets + 1, 1, lengths, &ticket));
    finish(queue, ticket);
    CHECK(!strcmp(bytes, "worldworld") && !tierio_file_close(file));

    tierio_node *node;
    tierio_kv *kv;
    const tierio_key keys[] = {{"absent", 6}, {"kept", 4}};
    CHECK(!tierio_connect(NULL, &node) && !tierio_kv_open(node, "files", &kv));
    CHECK(!tierio_kv_get_direct(kv, keys, buffers, NULL, 2, lengths));
    CHECK(lengths[0] == TIERIO_MISS && lengths[1] == 12 && !strcmp(bytes + 5, "hello, world"));
    CHECK(!tierio_submit_get_direct(queue, kv, keys + 1, buffers, (size_t[]){1}, 1, lengths, &ticket));
    finish(queue, ticket);
    CHECK(lengths[0] == 5 && !strncmp(bytes, "ello,", 5));
    tierio_kv_close(kv);
    tierio_disconnect(node);
    tierio_memory_free(memory);
}

int main(void) {
    tierio_queue *queue;
    tierio_memory *memory;
    tierio_file *file;
    CHECK(!tierio_queue_open(1, &queue));
    writes(queue);
    CHECK(!tierio_memory_allocate(4096, &memory) && tierio_memory_bytes(memory).iov_len == 4096);
    reads(queue, memory);

    int fd = memfd_create("own", MFD_ALLOW_SEALING);
    CHECK(!ftruncate(fd, 4096) && tierio_memory_import(fd, &memory) == TIERIO_INVALID);
    CHECK(strstr(tierio_last_error(), "F_SEAL_SHRINK"));
    CHECK(!fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) && !tierio_memory_import(fd, &memory) && !close(fd));
    reads(queue, memory);

    CHECK(tierio_memory_import(-1, &memory) == TIERIO_INVALID);
    CHECK(tierio_memory_allocate(0, &memory) == TIERIO_INVALID);
    CHECK(tierio_file_open("mnt/absent", 0, &file) == TIERIO_FILE);
    CHECK(tierio_file_open("mnt/kept", 2, &file) == TIERIO_INVALID);
    CHECK(tierio_file_read(NULL, NULL, NULL, 0, NULL) == TIERIO_INVALID && !tierio_file_close(NULL));
    tierio_queue_close(queue);
    return 0;
}
