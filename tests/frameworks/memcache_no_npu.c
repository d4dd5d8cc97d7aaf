// Preloaded, this lets MemCache start on a machine without an NPU.
//
// MemFabric, which holds MemCache's memory pool, is published only as a build for Ascend. That asks
// for the driver and for device memory even when the pool is in host memory, and copies through
// Ascend's runtime. These functions take the places of those parts. MemCache itself is unchanged.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <string.h>

enum { ASCEND_910B = 1 };

int check_driver(void) __asm__("_ZN3ock2mf14HalGvaPrecheckEv");
int load_runtime(void) __asm__("_ZN3ock2mf5DlApi11LoadLibraryERKSsj");
int reserve_device_memory(void) __asm__("_ZN3ock2mf17hybm_init_hbm_gvaEtmRmNS0_13AscendSocTypeEPPv");
int describe_device(void) __asm__("_ZN3ock2mf10MemSegment14InitDeviceInfoEi");

static void *variable(const char *name) {
    void *address = dlsym(RTLD_DEFAULT, name);
    assert(address);
    return address;
}

static int set_device(void) { return 0; }

static const char *chip_name(void) { return "Ascend910B"; }

static int copy(void *to, size_t room, const void *from, size_t length) {
    assert(length <= room);
    memcpy(to, from, length);
    return 0;
}

int check_driver(void) { return 0; }

int load_runtime(void) {
    *(void **)variable("_ZN3ock2mf8DlAclApi15pAclrtSetDeviceE") = set_device;
    *(void **)variable("_ZN3ock2mf8DlAclApi16pAclrtGetSocNameE") = chip_name;
    *(void **)variable("_ZN3ock2mf8DlAclApi12pAclrtMemcpyE") = copy;
    return 0;
}

int reserve_device_memory(void) { return 0; }

int describe_device(void) {
    *(int *)variable("_ZN3ock2mf10MemSegment8socType_E") = ASCEND_910B;
    return 0;
}
