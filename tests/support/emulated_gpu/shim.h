// Enough of CUDA to run generated kernels on the CPU. No order may be assumed, so blocks run one after
// another, last first, and each warp runs all the way to the block's next barrier before another starts. A
// warp's threads are coroutines that take turns. A launch can also mirror the order of a block's threads.

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct Dimensions {
    unsigned x, y, z;
};
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

enum State { NEW, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };
struct Copy {
    void* to;
    const void* from;
};
static struct Thread {
    State state;
    unsigned exchanges, copy_count;
    Copy copies[256];
    jmp_buf resume;
    char stack[1 << 16];
} threads[1024];
static jmp_buf scheduler;
static unsigned running;
static void (*body)();

// Unlike `swapcontext`, these jumps make no system call.
static void stop(State state) {
    threads[running].state = state;
    if (!_setjmp(threads[running].resume)) _longjmp(scheduler, 1);
}

static void __syncthreads() { stop(AT_BLOCK_BARRIER); }
static void __syncwarp() { stop(AT_WARP_BARRIER); }

static int __syncthreads_or(int vote) {
    static int votes;
    votes = 0;
    __syncthreads();
    votes |= vote != 0;
    __syncthreads();
    int result = votes;
    __syncthreads();
    return result;
}

// What each lane of the warp has offered. It lasts until the exchange after next. Lanes that do not exist
// offer a poison.
static char offers[32][2][32 * 64];
template <class T> const T* exchange(T offer) {
    static_assert(sizeof(T) <= 64);
    T* lanes = (T*)offers[running / 32][threads[running].exchanges++ % 2];
    unsigned count = blockDim.x * blockDim.y - running / 32 * 32;
    if (count < 32) memset(lanes + count, 0xFF, (32 - count) * sizeof(T));
    lanes[running % 32] = offer;
    __syncwarp();
    return lanes;
}

// Only the mask of a whole warp is emulated, and every lane must take part.
template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    if (~mask) __builtin_trap();
    return exchange(value)[lane & 31];
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, running ^ bits);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    return __shfl_sync(mask, value, running % 32 < distance ? running : running - distance);
}

static unsigned __ballot_sync(unsigned mask, int vote) {
    if (~mask) __builtin_trap();
    unsigned bits = 0;
    const int* votes = exchange(int(vote != 0));
    for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane] == 1) << lane;
    return bits;
}
static int __popc(unsigned bits) { return __builtin_popcount(bits); }

// It is poisoned for each block, and a block that writes past the size of the launch fails.
alignas(16) static char shared_memory[1 << 17];
static char* dynamic_shared() { return shared_memory; }

static void __threadfence() {}
static void __threadfence_system() {}
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short to_float16(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

template <class T> void atomicAdd(T* to, T value) { *to += value; }
// As on a GPU's global memory, subnormal floats count as zero.
static float flushed(float value) { return fpclassify(value) == FP_SUBNORMAL ? 0 : value; }
static void atomicAdd(float* to, float value) { *to = flushed(flushed(*to) + flushed(value)); }
template <class T> T atomicCAS(T* to, T expected, T value) { return __sync_val_compare_and_swap(to, expected, value); }

static unsigned atomicInc(unsigned* to, unsigned most) {
    unsigned old = *to;
    *to = old >= most ? 0 : old + 1;
    return old;
}

// An asynchronous copy arrives only when its thread waits for it.
static void start_copy(void* to, const void* from) {
    if (((long)to | (long)from) % 16 || threads[running].copy_count == 256) __builtin_trap();
    memset(to, 0xFF, 16);
    threads[running].copies[threads[running].copy_count++] = {to, from};
}

static void finish_copies() {
    for (Thread& thread = threads[running]; thread.copy_count;) {
        const Copy copy = thread.copies[--thread.copy_count];
        memcpy(copy.to, copy.from, 16);
    }
}

// The tensor cores' instructions, with the registers of each lane as the PTX manual lays them out. In an 8 x 8
// matrix, lane 4r + c holds elements 2c and 2c + 1 of row r, the first in the low half of a word.
template <bool TRANSPOSES> void load_matrices(unsigned (&words)[4], const unsigned short* row) {
    if ((long)row % 16 || (unsigned long)((char*)row - shared_memory) >= sizeof shared_memory) __builtin_trap();
    const unsigned short* const* rows = exchange(row);
    const int r = running % 32 / 4, c = running % 4 * 2;
    for (int matrix = 0; matrix < 4; ++matrix, rows += 8)
        words[matrix] = TRANSPOSES ? rows[c][r] | rows[c + 1][r] << 16 : rows[r][c] | rows[r][c + 1] << 16;
}

template <bool IS_BFLOAT16> unsigned round_pair(float low, float high) {
    auto rounded = [](float x) -> unsigned {
        const unsigned bits = __float_as_uint(x);
        return !IS_BFLOAT16 ? to_float16(x) : x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
}

// The left words are the top left, bottom left, top right and bottom right quarters. The right operand's two
// words are its top and bottom halves, each transposed. The sums are two from the top half and two from below.
template <bool IS_BFLOAT16>
void multiply_matrices(float (&sums)[4], const unsigned (&left)[4], unsigned top, unsigned bottom) {
    struct Registers {
        float pairs[6][2];
    } own;
    const unsigned words[] = {left[0], left[1], left[2], left[3], top, bottom};
    for (int index = 0; index < 12; ++index) {
        const unsigned short bits = words[index / 2] >> index % 2 * 16;
        own.pairs[index / 2][index % 2] = IS_BFLOAT16 ? __uint_as_float(bits << 16) : from_float16(bits);
    }
    const Registers* lanes = exchange(own);
    for (int index = 0; index < 4; ++index)
        for (int step = 0; step < 16; ++step) {
            const int row = running % 32 / 4, column = running % 4 * 2 + index % 2, holder = step % 8 / 2;
            sums[index] += lanes[row * 4 + holder].pairs[step / 8 * 2 + index / 2][step % 2] *
                           lanes[column * 4 + holder].pairs[4 + step / 8][step % 2];
        }
}

static void run_thread() {
    body();
    stop(FINISHED);
}

static void select_thread(unsigned thread) {
    running = thread, threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
}

__attribute__((noinline)) static void resume(Thread& thread) {
    if (_setjmp(scheduler)) return;
    if (thread.state != NEW) _longjmp(thread.resume, 1);
    static ucontext_t start;
    if (!start.uc_stack.ss_sp) getcontext(&start);
    start.uc_stack = {thread.stack, 0, sizeof thread.stack};
    makecontext(&start, run_thread, 0);
    setcontext(&start);
}

// Where all its threads have stopped, or NEW if they disagree.
static State run_warp(unsigned first, unsigned end, bool is_mirrored) {
    do {
        for (unsigned turn = 0; turn < end - first; ++turn) {
            select_thread(is_mirrored ? end - 1 - turn : first + turn);
            resume(threads[running]);
        }
        for (unsigned thread = first; thread < end; ++thread)
            if (threads[thread].state != threads[first].state) return NEW;
    } while (threads[first].state == AT_WARP_BARRIER);
    return threads[first].state;
}

// False if the threads disagree about a barrier.
static bool run_block(bool has_barriers, bool is_mirrored) {
    const unsigned count = blockDim.x * blockDim.y, warps = (count + 31) / 32;
    for (unsigned turn = 0; turn < count; ++turn) {
        select_thread(is_mirrored ? count - 1 - turn : turn);
        if (has_barriers) threads[running].state = NEW, threads[running].exchanges = 0;
        else body();
    }
    for (unsigned ended = 0; has_barriers && ended < warps;) {
        for (unsigned turn = 0; turn < warps; ++turn) {
            unsigned first = 32 * (is_mirrored ? warps - 1 - turn : turn);
            State state = run_warp(first, first + 32 < count ? first + 32 : count, is_mirrored);
            if (state == NEW) return false;
            ended += state == FINISHED;
        }
        if (ended % warps) return false;
    }
    return true;
}

static const long long* arguments;

// `shape` has the grid's three sizes, the block's two, the dynamic shared bytes, and whether to mirror.
static bool launch(void (*kernel)(), bool has_barriers, const unsigned* shape, const long long* words) {
    body = kernel, arguments = words, gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], 1};
    for (blockIdx.z = gridDim.z; blockIdx.z-- > 0;)
        for (blockIdx.y = gridDim.y; blockIdx.y-- > 0;)
            for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
                memset(shared_memory, 0xFF, shape[5] + 64);
                if (!run_block(has_barriers, shape[6])) return false;
                for (int past = 0; past < 64; ++past)
                    if (shared_memory[shape[5] + past] != char(0xFF)) return false;
            }
    return true;
}
inline float normcdff(float x) { return 0.5 * erfc(-x * M_SQRT1_2); }

// CUDA's pow may be a unit in the last place short, even of a whole result. This one is, from 2 on.
template <class T> T short_pow(T x, T y) {
    T result = pow(x, y);
    return fabs(result) >= 2 && isfinite(result) ? nextafter(result, T(0)) : result;
}
#define pow short_pow
#define powf short_pow
