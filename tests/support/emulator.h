// Enough of CUDA for g++ to run our kernels' source. Every thread is a coroutine, and one cluster runs at a time.
//
// Timing is as hostile as the rules allow. A warp runs until it must wait for another, in random order. A copy spoils
// its target when it starts and lands as late as it may, and wgmma reads its operands only when it is waited for.

#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
static struct { u32 x; } threadIdx, blockIdx, gridDim;

namespace ptx {

constexpr u32 BASE = 1024, STACK = 1 << 17;  // where dynamic shared memory starts in its window
struct Barrier { u32 arrived, phase; };
struct Warp { Barrier barrier; u32 posted[2][32][8]; };
struct Block { u8* shared; Barrier named[16], groups[8]; Warp warps[32]; u32 vote; };
struct Copy { u8* to; const void* from; u32 bytes, group; };
struct Product { void* d[128]; u8 a[2][32]; u64 a_at, b_at; int columns, types; bool add, held; u32 group; };
struct Thread { void* resume[5]; bool started, done; u32 index, rank, copies, products, groups[2]; Copy copy[128]; Product product[16]; };
struct Map { const u8* first; i64 size, width, height, pitch, box_width, box_height, swizzle; };
struct Transfer { Map map; u32 rank, to, barrier; int x, y; };
struct MBarrier { int bytes; u16 pending, count : 15, phase : 1; };

static Block blocks[2];
static Thread* self;
static Transfer transfers[256];
static Barrier cluster_barrier;
static u32 threads, cluster, shared_bytes, in_flight;
static u64 progress, rounds, due;  // a thread will go on by itself in round `due`
static void *scheduler[5], (*body)();
static const char* error;

[[gnu::noinline]] static void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] static void yield() { if (!__builtin_setjmp(self->resume)) jump(scheduler); }
static void require(bool condition, const char* text) { if (!condition) error = text, jump(scheduler); }
static u32 lane() { return self->index % 32; }
static Block& block() { return blocks[self->rank]; }

static u8* at(u32 address, u32 bytes, u32 rank = self->rank) {
    require(address >= BASE && address - BASE + bytes <= shared_bytes && address % bytes == 0, "a stray or misaligned shared address");
    return blocks[rank].shared + (address - BASE);
}

static void arrive(Barrier& barrier, u32 count) {
    if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.phase, ++progress;
}

static void meet(Barrier& barrier, u32 count) {
    const u32 phase = barrier.phase;
    arrive(barrier, count);
    while (barrier.phase == phase) yield();
}

// Returns what every lane of the warp has posted.
template <class... T> static auto exchange(T... words) {
    Warp& warp = block().warps[self->index / 32];
    const auto posted = warp.posted[warp.barrier.phase % 2];
    u32* own = posted[lane()];
    (memcpy(own++, &words, 4), ...);
    meet(warp.barrier, 32);
    return posted;
}

template <int N> using Registers = void* const (&)[N];
static u32& word(void* place) { return *(u32*)place; }
static float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
static u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }
static float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
static float from_bf16(u16 bits) { return as_float(bits << 16); }
static u32 to_f16(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
static u32 to_bf16(float x) { return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16; }
static u32 saturated(int x) { return x < 0 ? 0 : x > 255 ? 255 : x; }
static void halves(u32& pair, Registers<2> two) { pair = word(two[0]) | word(two[1]) << 16; }
static void halves(Registers<2> two, u32 pair) { word(two[0]) = pair & 0xffff, word(two[1]) = pair >> 16; }

static void move_words(Registers<4> r, u32 address, bool load) {
    for (int i = 0; i < 4; ++i) load ? memcpy(r[i], at(address, 16) + 4 * i, 4) : memcpy(at(address, 16) + 4 * i, r[i], 4);
}

// ---- Matrices ----

enum Type { s8, u8_, u8_u8, f16_, bf16_ };

static void add_products(u32& sum, const void* a, const void* b, int bytes, int type) {
    if (type == s8) for (int i = 0; i < bytes; ++i) sum += ((const signed char*)a)[i] * ((const signed char*)b)[i];
    else if (type == u8_) for (int i = 0; i < bytes; ++i) sum += ((const u8*)a)[i] * ((const signed char*)b)[i];
    else if (type == u8_u8) for (int i = 0; i < bytes; ++i) sum += ((const u8*)a)[i] * ((const u8*)b)[i];
    else for (int i = 0; i < bytes / 2; ++i) {
        const auto widen = type == f16_ ? from_f16 : from_bf16;
        sum = as_bits(as_float(sum) + widen(((const u16*)a)[i]) * widen(((const u16*)b)[i]));
    }
}

// Each 8 x 16-byte matrix is one register of the warp: lane l has the four bytes from 4 (l % 4) of row l / 4.
template <int D, int A, int B> static void mma(Type type, Registers<D> d, Registers<A> a, Registers<B> b) {
    const auto all = exchange(word(a[0]), word(a[1 % A]), word(a[2 % A]), word(a[3 % A]), word(b[0]), word(b[1 % B]));
    for (int e = 0; e < D; ++e)
        for (int k = 0; k < 4 * B; ++k)
            add_products(word(d[e]), &all[lane() / 4 * 4 + k % 4][k / 4 * 2 + e / 2], &all[(lane() % 4 * 2 + e % 2) * 4 + k % 4][4 + k / 4], 4, type);
}

static void move_matrices(Registers<4> r, u32 address, bool load) {
    const auto all = exchange(address);
    for (int i = 0; i < 4; ++i) {
        u32 banks = 0;
        for (int row = 0; row < 8; ++row) banks |= 1 << all[8 * i + row][0] / 16 % 8;
        require(banks == 255, "a bank conflict in ldmatrix or stmatrix");
        u32& stored = word(at(all[8 * i + lane() / 4][0], 16) + lane() % 4 * 4);
        if (load) word(r[i]) = stored; else stored = word(r[i]);
    }
    exchange();
}

static u32 swizzled(u32 address, u32 swizzle) { return swizzle ? address ^ (address >> 7) % (swizzle / 16) << 4 : address; }

static const u8* described(u64 descriptor, int row, int chunk) {
    const u32 swizzle = 256 >> (descriptor >> 62), start = (descriptor & 0x3fff) * 16, eight_rows = (descriptor >> 32 & 0x3fff) * 16;
    return at(swizzled(start + row / 8 * eight_rows + row % 8 * swizzle + 16 * chunk, swizzle), 16);
}

template <int D> static Product& wgmma(Type type, Registers<D> d, u64 a, u64 b, bool add) {
    require(self->products < 16, "too many wgmma in flight");
    Product& product = self->product[self->products++] = {{}, {}, a, b, 2 * D, type, add, false, self->groups[1]};
    memcpy(product.d, d, sizeof d);
    return product;
}

template <int D> static void wgmma(Type type, Registers<D> d, Registers<4> a, u64 b, bool add) {
    const auto all = exchange(word(a[0]), word(a[1]), word(a[2]), word(a[3]));
    Product& product = wgmma(type, d, 0, b, add);
    product.held = true;
    for (int i = 0; i < 16; ++i) memcpy(product.a[i / 8] + i % 8 * 4, &all[lane() / 4 * 4 + i % 4][i % 8 / 4 * 2 + i / 8], 4);
}

// Finishes the members of all but the last `pending` groups.
template <class T, class Finish> static void retire(T* queue, u32& count, u32 groups, u32 pending, Finish finish) {
    u32 done = 0;
    while (done < count && queue[done].group + pending < groups) finish(queue[done++]);
    memmove(queue, queue + done, (count -= done) * sizeof(T));
}

static void wgmma_wait(u32 pending) {
    for (const u64 now = rounds; rounds < now + 2;) due = now + 2, yield();  // every other warp has a turn
    retire(self->product, self->products, self->groups[1], pending, [](Product& p) {
        for (int n = 0; n < p.columns / 2; ++n) {
            const int r = n / 2 % 2, row = self->index % 128 / 32 * 16 + lane() / 4 + 8 * r, column = n / 4 * 8 + lane() % 4 * 2 + n % 2;
            if (!p.add) word(p.d[n]) = 0;
            for (int chunk = 0; chunk < 2; ++chunk)
                add_products(word(p.d[n]), p.held ? p.a[r] + 16 * chunk : described(p.a_at, row, chunk), described(p.b_at, column, chunk), 16, p.types);
        }
    });
    meet(block().groups[self->index / 128], 128);
}

// ---- Copies and mbarriers ----

static void copy_async(u32 to, const void* from, u32 bytes) {
    require((u64)from % 16 == 0 && self->copies < 128, "a misaligned copy, or too many");
    self->copy[self->copies++] = {(u8*)memset(at(to, 16), 0xff, 16), from, bytes, self->groups[0]};
}

static void await_copies(u32 pending) {
    retire(self->copy, self->copies, self->groups[0], pending, [](Copy& copy) { memcpy(memset(copy.to, 0, 16), copy.from, copy.bytes); });
}

static MBarrier& mbarrier(u32 address, u32 rank = self->rank) { return *(MBarrier*)at(address & 0xffffff, 8, address >> 24 ? (address >> 24) - 1 : rank); }

static void update(MBarrier& barrier, int arrivals, int bytes) {
    require(barrier.pending >= arrivals && barrier.count < 0x7fff, "an mbarrier is not set up, or has an arrival too many");
    barrier.pending -= arrivals, barrier.bytes += bytes, ++progress;
    if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.count, barrier.phase ^= 1;
}

static bool try_wait(u32 address, u32 parity) { return mbarrier(address).phase != parity || (yield(), false); }

static void write_box(const Transfer& t, bool spoil) {
    const Map& map = t.map;
    for (i64 row = 0, pitch = map.box_width * map.size; row < map.box_height; ++row)
        for (i64 byte = 0; byte < pitch; ++byte) {
            const i64 x = t.x * map.size + byte, y = t.y + row;
            *at(swizzled(t.to + row * pitch + byte, map.swizzle), 1, t.rank) =
                spoil ? 0xff : x >= 0 && y >= 0 && x < map.width * map.size && y < map.height ? map.first[y * map.pitch + x] : 0;
        }
    if (!spoil) update(mbarrier(t.barrier, t.rank), 0, -map.box_width * map.size * map.box_height);
}

static void tma(u32 to, const void* map, int x, int y, u32 barrier, u32 ranks = 1 << self->rank) {
    require(to % 128 == 0 && in_flight < 250, "a misaligned box, or too many");
    for (u32 rank = 0; rank < cluster; ++rank)
        if (ranks >> rank & 1) write_box(transfers[in_flight++] = {*(const Map*)map, rank, to, barrier, x, y}, true);
}

static void bulk_copy(u32 to, const void* from, u32 bytes, u32 barrier) {
    require((to | (u64)from | bytes) % 16 == 0 && in_flight < 250, "a misaligned bulk copy, or too many");
    write_box(transfers[in_flight++] = {{(const u8*)from, 1, bytes, 1, bytes, bytes, 1, 0}, self->rank, to, barrier, 0, 0}, true);
}

// ---- Running ----

static void enter() {
    body();
    require(!self->products, "a thread ended with wgmma in flight");
    self->done = true, ++progress;
    jump(scheduler);
}

[[gnu::noinline]] static void run(Thread& thread, char* stack, u32 first_block) {
    self = &thread, threadIdx.x = thread.index, blockIdx.x = first_block + thread.rank;
    if (__builtin_setjmp(scheduler)) return;
    if (thread.started) jump(thread.resume);
    static ucontext_t context;
    thread.started = true;
    getcontext(&context);
    context.uc_stack = {stack, 0, STACK};
    makecontext(&context, enter, 0);
    setcontext(&context);
}

[[gnu::noinline]] static void land_a_transfer() {
    if (__builtin_setjmp(scheduler)) return;
    Transfer& chosen = transfers[rand() % in_flight];
    write_box(chosen, false);
    chosen = transfers[--in_flight];
}

static void run_cluster(Thread* all, char* stacks, u32 first_block) {
    const u32 count = threads * cluster, warps = count / 32;
    for (u32 i = 0; i < count; ++i) memset(all + i, 0, __builtin_offsetof(Thread, copy)), all[i].index = i % threads, all[i].rank = i / threads;
    for (u32 left = count; left && !error; ++rounds) {
        const u64 before = progress;
        for (u32 turn = 0, start = rand(), back = rand() % 2; turn < warps; ++turn) {
            const u32 warp = (start + (back ? warps - turn : turn)) % warps;
            for (u64 seen = ~progress; seen != progress;) {
                seen = progress;
                for (u32 i = 32 * warp; i < 32 * warp + 32 && !error; ++i)
                    if (!all[i].done) run(all[i], stacks + (u64)i * STACK, first_block), left -= all[i].done;
            }
        }
        if (error || !left || (progress != before && rand() % 2)) continue;
        if (in_flight) land_a_transfer();
        else if (progress == before && rounds > due) error = "a deadlock";
    }
    if (in_flight && !error) error = "a block ended with a transfer in flight";
}

static const char* launch(void (*kernel)(), u32 grid, u32 block_threads, u32 shared, u32 cluster_size) {
    body = kernel, gridDim.x = grid, threads = block_threads, shared_bytes = shared, cluster = cluster_size;
    error = nullptr, in_flight = 0, cluster_barrier = {};
    Thread* const all = (Thread*)malloc(sizeof(Thread) * threads * cluster);
    char* const stacks = (char*)malloc((u64)STACK * threads * cluster);
    for (u32 first = 0; first < grid && !error; first += cluster) {
        for (Block& each : blocks) each = {(u8*)memset(malloc(shared), 0xff, shared)};
        run_cluster(all, stacks, first);
        for (Block& each : blocks) free(each.shared);
    }
    free(all), free(stacks);
    return error;
}

}  // namespace ptx

// ---- CUDA's built-in functions ----

static uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
static uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
static int2 make_int2(int x, int y) { return {x, y}; }
static float2 make_float2(float x, float y) { return {x, y}; }
template <class A, class B> static auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> static auto max(A a, B b) { return a > b ? a : b; }
template <class T> static T __ldg(const T* from) { return *from; }
template <class T> static T __ldcg(const T* from) { return *from; }
extern "C" float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), fabsf(float), sqrtf(float);
static float __uint_as_float(u32 bits) { return ptx::as_float(bits); }
static u32 __float_as_uint(float x) { return ptx::as_bits(x); }
static int __float2int_rn(float x) { return x != x ? 0 : __builtin_rintf(fminf(fmaxf(x, -2e9f), 2e9f)); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fdividef(float a, float b) { return a / b; }
static float rounded_up(double x) { return (float)x < x ? __builtin_nextafterf(x, __builtin_inff()) : x; }
static float __fmul_ru(float a, float b) { return rounded_up((double)a * b); }
static float __fadd_ru(float a, float b) { return rounded_up((double)a + b); }
static int __popc(u32 x) { return __builtin_popcount(x); }
static int atomicAdd(int* to, int x) { return (*to += x) - x; }
static void __threadfence() {}
static void __syncwarp() { ptx::exchange(); }
static void __syncthreads() { ptx::meet(ptx::block().named[0], ptx::threads); }
static u64 __cvta_generic_to_shared(const void* pointer) { return (const u8*)pointer - ptx::block().shared + ptx::BASE; }
template <class T> static T __shfl_sync(u32, T x, int lane) { return __builtin_bit_cast(T, ptx::exchange(x)[lane][0]); }
template <class T> static T __shfl_xor_sync(u32 mask, T x, int distance) { return __shfl_sync(mask, x, ptx::lane() ^ distance); }

static u32 __byte_perm(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) result |= (((u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

static bool __any_sync(u32, u32 vote) {
    const auto all = ptx::exchange(vote);
    for (int lane = 0; lane < 32; ++lane) vote |= all[lane][0];
    return vote;
}

static bool __all_sync(u32 mask, u32 vote) { return !__any_sync(mask, !vote); }

static bool __syncthreads_or(bool vote) {
    ptx::block().vote = 0, __syncthreads();
    ptx::block().vote |= vote, __syncthreads();
    return vote = ptx::block().vote, __syncthreads(), vote;
}
