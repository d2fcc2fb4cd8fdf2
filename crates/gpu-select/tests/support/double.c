// A test double of NVML and of the CUDA driver's enumeration. It reads its cards from the file
// $FAKE_MACHINE/cards, which mod.rs writes. PROCESS_API is the newest process call that it has.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { UNKNOWN = -1 };
typedef unsigned long long u64;

typedef struct {
    char uuid[64], name[64];
    long long total_mib, free_mib;
    int bus, load, cores, major, mode, processes, handle_status, query_status;
    int parent, slot, mig, nvlink_island, pcie_switch, list_grows;
} Card;

static Card cards[128];
static int card_count, init_status;

static FILE *open_in_machine(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_MACHINE"), name);
    return fopen(path, mode);
}

static void read_cards(void) {
    FILE *file = open_in_machine("cards", "re");
    if (!file || fscanf(file, "%d %d", &init_status, &card_count) != 2) abort();
    for (Card *c = cards; c < cards + card_count; c++)
        if (fscanf(file, " %63[^|]|%63[^|]|%lld %lld %d %d %d %d %d %d %d %d %d %d %d %d %d %d",
                   c->uuid, c->name, &c->total_mib, &c->free_mib, &c->bus, &c->load, &c->cores,
                   &c->major, &c->mode, &c->processes, &c->handle_status, &c->query_status,
                   &c->parent, &c->slot, &c->mig, &c->nvlink_island, &c->pcie_switch,
                   &c->list_grows) != 18)
            abort();
    fclose(file);
}

typedef struct { unsigned pid; u64 bytes; } Tenant;

// The card's processes in the file $FAKE_MACHINE/tenants, whose lines are: card, process id, GiB.
static int read_tenants(Card *c, Tenant *tenants) {
    FILE *file = open_in_machine("tenants", "re");
    int count = 0, card;
    while (file && fscanf(file, "%d %u %llu", &card, &tenants[count].pid, &tenants[count].bytes) == 3)
        if (card == c - cards) tenants[count++].bytes <<= 30;
    if (file) fclose(file);
    return count;
}

static u64 free_bytes(Card *c) {
    Tenant tenants[64];
    u64 bytes = c->free_mib * (1 << 20);
    for (int i = read_tenants(c, tenants); i--;) bytes -= tenants[i].bytes;
    return bytes;
}

static int status(Card *c, long long figure) {
    return c->query_status ? c->query_status : figure == UNKNOWN ? UNSUPPORTED : OK;
}

#ifdef NVML
// It adds a byte to $FAKE_MACHINE/nvml-starts, unless that is another user's.
int nvmlInit_v2(void) {
    FILE *starts = open_in_machine("nvml-starts", "ae");
    if (starts) fputc('.', starts), fclose(starts);
    read_cards();
    return init_status;
}

int nvmlShutdown(void) { return OK; }

// MIG instances follow all the cards in the file.
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 0;
    for (int i = 0; i < card_count; i++) *count += cards[i].parent == UNKNOWN;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **c) {
    read_cards();
    *c = &cards[index];
    return cards[index].handle_status;
}

int nvmlDeviceGetUUID(Card *c, char *out, unsigned size) { snprintf(out, size, "%s", c->uuid); return OK; }
int nvmlDeviceGetName(Card *c, char *out, unsigned size) { snprintf(out, size, "%s", c->name); return OK; }
int nvmlDeviceGetComputeMode(Card *c, int *mode) { *mode = c->mode; return status(c, 0); }
int nvmlDeviceGetNumGpuCores(Card *c, int *cores) { *cores = c->cores; return status(c, c->cores); }
int nvmlDeviceGetMaxClockInfo(Card *c, int type, int *mhz) { *mhz = 1700; return status(c, 0); }

int nvmlDeviceGetCudaComputeCapability(Card *c, int *major, int *minor) {
    *major = c->major, *minor = 0;
    return status(c, c->major);
}

int nvmlDeviceGetPciInfo_v3(Card *c, void *out) {
    struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } *pci = out;
    memset(pci, 0, sizeof *pci);
    pci->bus = c->bus;
    snprintf(pci->text, sizeof pci->text, "00000000:%02X:00.0", c->bus);
    return status(c, 0);
}

int nvmlDeviceGetUtilizationRates(Card *c, int *rates) {
    rates[0] = rates[1] = c->load;
    return status(c, c->load);
}

int nvmlDeviceGetMemoryInfo(Card *c, u64 *memory) {
    memory[0] = c->total_mib * (1 << 20), memory[1] = free_bytes(c);
    memory[2] = memory[0] - memory[1];
    return status(c, c->total_mib);
}

// The tenants come first. The other ids are of no process, and their memory is "not available",
// as in a container and on WSL.
static inline int list_processes(Card *c, unsigned *count, char *entries, size_t entry_size) {
    static int calls;
    if (status(c, c->processes)) return status(c, c->processes);
    unsigned room = *count;
    Tenant tenants[64];
    unsigned known = read_tenants(c, tenants);
    *count = known + c->processes + (c->list_grows && calls++ ? 20 : 0);
    if (*count > room) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) {
        memset(entries + i * entry_size, 0xff, entry_size);
        *(unsigned *)(entries + i * entry_size) = 5000000 + i;
        if (i < known) memcpy(entries + i * entry_size, &tenants[i], sizeof *tenants);
    }
    return OK;
}

int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size) {
    const char *name = getenv("FAKE_PROCESS_NAME");
    if (name) snprintf(out, size, "%s", name);
    return name ? OK : NOT_FOUND;
}

#if PROCESS_API >= 1
int nvmlDeviceGetComputeRunningProcesses(Card *c, unsigned *n, char *out) { return list_processes(c, n, out, 16); }
#endif
#if PROCESS_API >= 2
int nvmlDeviceGetComputeRunningProcesses_v2(Card *c, unsigned *n, char *out) { return list_processes(c, n, out, 24); }
#endif
#if PROCESS_API >= 3
int nvmlDeviceGetComputeRunningProcesses_v3(Card *c, unsigned *n, char *out) { return list_processes(c, n, out, 24); }

int nvmlDeviceGetNumaNodeId(Card *c, unsigned *node) {
    *node = 1;
    return strstr(c->name, "GH200") ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(Card *c, u64 *memory) {
    int result = nvmlDeviceGetMemoryInfo(c, memory + 2);
    memory[1] = memory[2], memory[2] = 0;
    return result;
}
#endif

int nvmlDeviceGetMigMode(Card *c, int *now, int *pending) {
    *now = *pending = c->mig;
    return c->mig ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Card *c, int slot, Card **instance) {
    for (*instance = cards; *instance < cards + card_count; ++*instance)
        if ((*instance)->parent == c - cards && (*instance)->slot == slot) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetMaxMigDeviceCount(Card *c, int *slots) { *slots = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(Card *c, int *id) { *id = c->slot + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(Card *c, int *id) { *id = 0; return OK; }
int nvmlDeviceGetAttributes_v2(Card *c, int *attributes) { attributes[0] = c->cores / 128; return OK; }

int nvmlDeviceGetP2PStatus(Card *a, Card *b, int capability, int *answer) {
    int joined = a->nvlink_island && a->nvlink_island == b->nvlink_island;
    *answer = capability != 2 || joined ? 0 : 5;
    return OK;
}

int nvmlDeviceGetTopologyCommonAncestor(Card *a, Card *b, int *level) {
    *level = a->pcie_switch && a->pcie_switch == b->pcie_switch ? 10 : 50;
    return OK;
}

#else
static Card *shown[128];
static int shown_count, started;
enum { NOT_INITIALIZED = 3 };

static int driver_order(const void *left, const void *right) {
    Card *a = *(Card **)left, *b = *(Card **)right;
    const char *order = getenv("CUDA_DEVICE_ORDER");
    int by_bus = order && !strcmp(order, "PCI_BUS_ID");
    return by_bus || a->cores == b->cores ? a->bus - b->bus : b->cores - a->cores;
}

// Only well-formed lists of CUDA_VISIBLE_DEVICES reach this double.
int cuInit(unsigned flags) {
    Card *all[128];
    int count = 0;
    if (started++ && shown_count) return OK;
    read_cards();
    fclose(open_in_machine("driver-started", "we"));
    for (int i = 0; i < card_count; i++)
        if (!status(&cards[i], 0) && !cards[i].handle_status && !cards[i].mig) all[count++] = &cards[i];
    qsort(all, count, sizeof *all, driver_order);
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    shown_count = entry ? 0 : count;
    memcpy(shown, all, count * sizeof *all);
    for (; entry && *entry; entry += strcspn(entry, ","), entry += *entry == ',')
        for (int i = 0; i < count; i++)
            if (*entry > '9' ? !strncmp(entry, all[i]->uuid, 40) : atoi(entry) == i) shown[shown_count++] = all[i];
    for (int i = 0; i < shown_count; i++)
        for (int earlier = 0; earlier < i; earlier++)
            if (shown[earlier] == shown[i]) return INVALID_DEVICE;
    return shown_count ? OK : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { *version = 12080; return OK; }
int cuGetErrorName(int error, const char **text) { *text = "CUDA_ERROR"; return OK; }
int cuGetErrorString(int error, const char **text) { *text = "an error"; return OK; }
int cuDeviceGetCount(int *count) { *count = shown_count; return started ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetName(char *out, int size, int d) { snprintf(out, size, "%s", shown[d]->name); return OK; }
int cuDeviceTotalMem_v2(u64 *bytes, int d) { *bytes = shown[d]->total_mib * (1 << 20); return OK; }

static Card *current;

int cuDevicePrimaryCtxRetain(Card **context, int d) {
    enum { OUT_OF_MEMORY = 2, OTHER_FAILURE = 999 };
    read_cards();
    *context = shown[d];
    return getenv("FAKE_NO_CONTEXT") ? OTHER_FAILURE : free_bytes(shown[d]) ? OK : OUT_OF_MEMORY;
}

int cuDevicePrimaryCtxRelease_v2(int d) { return OK; }
int cuCtxPushCurrent_v2(Card *context) { current = context; return OK; }
int cuCtxPopCurrent_v2(Card **context) { *context = current, current = NULL; return OK; }
int cuMemGetInfo_v2(u64 *free, u64 *total) { *free = free_bytes(current), *total = current->total_mib << 20; return OK; }

int cuDeviceGetUuid_v2(unsigned char *out, int d) {
    for (const char *hex = shown[d]->uuid + 4; *hex; hex += 2) sscanf(hex += *hex == '-', "%2hhx", out++);
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int d) {
    enum { CLOCK = 13, MULTIPROCESSORS = 16, INTEGRATED = 18, MODE = 20, BUS = 33, MAJOR = 75 };
    switch (attribute) {
    case CLOCK: *value = 1700000; break;
    case MULTIPROCESSORS: *value = shown[d]->cores / 128; break;
    case INTEGRATED: *value = shown[d]->total_mib == UNKNOWN; break;
    case MODE: *value = shown[d]->mode; break;
    case BUS: *value = shown[d]->bus; break;
    case MAJOR: *value = shown[d]->major; break;
    default: *value = 0;
    }
    return OK;
}
#endif
