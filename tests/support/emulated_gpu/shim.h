// Enough of CUDA to run generated kernels on the CPU. A block's threads are coroutines that take turns
// between barriers, and blocks run one after another, last first, since no order may be assumed. A
// launch can also mirror the order of a block's threads.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct Dimensions {
    unsigned x, y;
};
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 15];
static bool finished[1024];
static unsigned running;
static void (*body)();

static void __syncthreads() { swapcontext(&threads[running], &scheduler); }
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

static void run_thread() {
    body();
    finished[running] = true;
}

// False if some threads ended while others wait at a barrier.
static bool run_block(bool has_barriers, bool is_mirrored) {
    unsigned count = blockDim.x * blockDim.y, ended = 0;
    for (unsigned thread = 0; has_barriers && thread < count; ++thread) {
        getcontext(&threads[thread]);
        threads[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
        threads[thread].uc_link = &scheduler;
        makecontext(&threads[thread], run_thread, 0);
        finished[thread] = false;
    }
    while (!ended)
        for (running = 0; running < count; ++running) {
            unsigned thread = is_mirrored ? count - 1 - running : running;
            threadIdx = {thread % blockDim.x, thread / blockDim.x};
            if (has_barriers) swapcontext(&scheduler, &threads[running]);
            else run_thread();
            ended += finished[running];
        }
    return ended == count;
}

static const long long* arguments;

static bool launch(void (*kernel)(), bool has_barriers, const unsigned* shape, const long long* words) {
    body = kernel, arguments = words, gridDim = {shape[0], shape[1]}, blockDim = {shape[2], shape[3]};
    for (blockIdx.y = gridDim.y; blockIdx.y-- > 0;)
        for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;)
            if (!run_block(has_barriers, shape[4])) return false;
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
