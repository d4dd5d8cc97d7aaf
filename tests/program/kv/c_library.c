#define _POSIX_C_SOURCE 200809L
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tierio.h>

#define CHECK(condition)                                                                 \
    if (!(condition)) {                                                                  \
        fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, tierio_last_error()); \
        exit(1);                                                                         \
    }

static const tierio_key keys[] = {{"a", 1}, {"\0b", 2}, {"none", 4}};
static const struct iovec layers[] = {{"fir", 3}, {NULL, 0}, {"st", 2}, {"second", 6}};
static const tierio_buffer values[] = {{layers, 3}, {layers + 3, 1}};

static char bytes[3][8];
static const struct iovec room[] = {{bytes[0], 8}, {bytes[1], 8}, {bytes[2], 2}};
static const tierio_buffer buffers[] = {{room, 1}, {room + 1, 1}, {room + 2, 1}};
static int64_t results[3];

static int results_are(int64_t a, int64_t b, int64_t c) {
    return results[0] == a && results[1] == b && results[2] == c;
}

static void blocking_calls(const tierio_kv *kv) {
    CHECK(tierio_kv_put(kv, keys, values, 2, NULL, results) == TIERIO_OK);
    CHECK(results_are(TIERIO_STORED, TIERIO_STORED, 0));
    tierio_put_options options = {sizeof options, keys[0], 60000, TIERIO_IF_ABSENT};
    CHECK(tierio_kv_put(kv, keys + 1, values, 1, &options, results) == TIERIO_OK);
    CHECK(results[0] == TIERIO_PRESENT);

    CHECK(tierio_kv_get(kv, keys, buffers, NULL, 3, results) == TIERIO_OK);
    CHECK(results_are(5, 6, TIERIO_MISS) && !strcmp(bytes[0], "first") && !strcmp(bytes[1], "second"));
    CHECK(tierio_kv_get(kv, keys, buffers + 2, (size_t[]){1}, 1, results) == TIERIO_OK);
    CHECK(results[0] == 2 && !strcmp(bytes[2], "ir"));

    size_t found;
    CHECK(tierio_kv_longest_prefix(kv, keys, 3, &found) == TIERIO_OK && found == 2);
    CHECK(tierio_kv_lookup(kv, keys, 3, results) == TIERIO_OK && results_are(5, 6, TIERIO_MISS));
    CHECK(tierio_kv_pin(kv, keys, 3, results) == TIERIO_OK && results_are(1, 1, 0));
    CHECK(tierio_kv_delete(kv, keys, 1, results) == TIERIO_OK && results[0] == 1);
    CHECK(tierio_kv_unpin(kv, keys, 3, results) == TIERIO_OK && results_are(0, 1, 0));
    CHECK(tierio_kv_flush(kv) == TIERIO_OK);
}

static void errors(const tierio_kv *kv) {
    CHECK(tierio_kv_get(kv, keys + 1, buffers + 2, NULL, 1, results) == TIERIO_BUFFER_TOO_SMALL);
    CHECK(strstr(tierio_last_error(), "has 6 bytes"));
    CHECK(tierio_kv_lookup(kv, NULL, 1, results) == TIERIO_INVALID);
    CHECK(tierio_kv_delete(kv, keys + 1, 1, NULL) == TIERIO_INVALID);
    CHECK(tierio_kv_flush(NULL) == TIERIO_INVALID && strstr(tierio_last_error(), "`kv` is NULL"));
    CHECK(tierio_kv_lookup(kv, NULL, 0, NULL) == TIERIO_OK);
    CHECK(tierio_kv_put(kv, keys, values, 1, &(tierio_put_options){0}, results) == TIERIO_INVALID);

    CHECK(tierio_kv_set_quota(kv, 8) == TIERIO_OK);
    CHECK(tierio_kv_put(kv, keys, &(tierio_buffer){layers, 4}, 1, NULL, results) == TIERIO_TOO_LARGE);
    CHECK(tierio_kv_set_quota(kv, TIERIO_NO_QUOTA) == TIERIO_OK);

    tierio_node *node;
    tierio_options options = {sizeof options, .cache_dir = "nowhere", .flags = TIERIO_NO_START};
    CHECK(tierio_connect(&options, &node) == TIERIO_UNAVAILABLE);
}

static void clearing(const tierio_node *node) {
    tierio_kv *kv;
    CHECK(tierio_kv_open_immutable(node, "hashes", &kv) == TIERIO_OK);
    CHECK(tierio_kv_put(kv, keys, values, 1, NULL, results) == TIERIO_OK);
    CHECK(tierio_kv_clear(kv) == TIERIO_OK);
    CHECK(tierio_kv_delete(kv, keys, 1, results) == TIERIO_OK && results[0] == 0);
    tierio_kv_close(kv);
}

static void queued_calls(const tierio_kv *kv) {
    tierio_queue *queue;
    uint64_t tickets[7];
    int64_t put, got, refused, length, deleted;
    size_t found, count;
    CHECK(tierio_queue_open(1, &queue) == TIERIO_OK);
    memset(bytes, 0, sizeof bytes);
    CHECK(!tierio_submit_put(queue, kv, keys, values, 1, NULL, &put, &tickets[0]));
    CHECK(!tierio_submit_get(queue, kv, keys, buffers, NULL, 1, &got, &tickets[1]));
    CHECK(!tierio_submit_get(queue, kv, keys, buffers + 2, NULL, 1, &refused, &tickets[2]));
    CHECK(!tierio_submit_lookup(queue, kv, keys, 1, &length, &tickets[3]));
    CHECK(!tierio_submit_longest_prefix(queue, kv, keys, 3, &found, &tickets[4]));
    CHECK(!tierio_submit_delete(queue, kv, keys, 1, &deleted, &tickets[5]));
    CHECK(!tierio_submit_flush(queue, kv, &tickets[6]));

    struct pollfd ready = {tierio_queue_fd(queue), POLLIN};
    for (int i = 0; i < 7; i++) {
        tierio_completion done;
        CHECK(poll(&ready, 1, 60000) == 1);
        CHECK(tierio_queue_poll(queue, &done, 1, 0, &count) == TIERIO_OK && count == 1);
        CHECK(done.ticket == tickets[i]);
        CHECK(done.status == (i == 2 ? TIERIO_BUFFER_TOO_SMALL : TIERIO_OK));
        CHECK((strstr(done.error, "has 5 bytes") != NULL) == (i == 2));
    }
    CHECK(poll(&ready, 1, 0) == 0);
    CHECK(put == TIERIO_STORED && got == 5 && length == 5 && found == 2 && deleted == 1);
    CHECK(!strcmp(bytes[0], "first"));
    tierio_queue_close(queue);
}

int main(void) {
    tierio_node *node;
    tierio_kv *kv;
    CHECK(tierio_connect(NULL, &node) == TIERIO_OK);
    CHECK(tierio_kv_open(node, "model", &kv) == TIERIO_OK);
    clearing(node);
    tierio_disconnect(node);
    blocking_calls(kv);
    errors(kv);
    queued_calls(kv);
    tierio_kv_close(kv);
    tierio_kv_close(NULL);
    return 0;
}
