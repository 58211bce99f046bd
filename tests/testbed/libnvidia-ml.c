/* A stand-in for NVML. Of its STAND_IN_GPUS devices the first is 80% busy, and the rest are idle.
   STAND_IN_NVML=hang or crash makes it misbehave, and mig leaves out the utilisation. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct utilization { unsigned gpu, memory; };
struct memory { unsigned long long total, free, used; };

static int is_mode(const char *mode) {
    return getenv("STAND_IN_NVML") && !strcmp(getenv("STAND_IN_NVML"), mode);
}

int nvmlInit_v2(void) { return getenv("STAND_IN_GPUS") ? 0 : 9; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = atoi(getenv("STAND_IN_GPUS")); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)(0x7f0000000000 + index);
    return 0;
}
int nvmlDeviceGetUtilizationRates(void *device, struct utilization *rates) {
    if (is_mode("hang")) sleep(8);
    if (is_mode("crash")) abort();
    if (is_mode("mig")) return 3;
    *rates = (struct utilization){device == (void *)0x7f0000000000 ? 80 : 0, 33};
    return 0;
}
int nvmlDeviceGetMemoryInfo(void *device, struct memory *memory) {
    *memory = (struct memory){24ULL << 30, 18ULL << 30, 6ULL << 30};
    return 0;
}
