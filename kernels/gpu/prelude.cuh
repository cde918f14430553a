// What every generated kernel may use. It includes no header, so NVRTC needs none installed.

typedef long long i64;
typedef unsigned long long u64;
// A 16-bit float is held as its bits, since no arithmetic is done on it.
typedef unsigned short bits16;

// A buffer that moves between runs is found through a word of the control block, since a graph freezes
// its parameters. Any other has no such word, and `offset` is its address.
template <class T> __device__ inline T* locate(i64 word, i64 offset) {
    return (T*)((word ? *(const i64*)word : 0) + offset);
}

template <class T, int N> struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Lanes {
    T lane[N];
    __device__ T& operator[](int index) { return lane[index]; }
};

// `count` elements that are `stride` apart: one wide access where they are adjacent and aligned.
template <int N, class T> __device__ inline Lanes<T, N> load(const T* from, i64 stride, int count) {
    if (stride == 1 && count == N && (i64)from % alignof(Lanes<T, N>) == 0) return *(const Lanes<T, N>*)from;
    Lanes<T, N> lanes;
#pragma unroll
    for (int index = 0; index < N; ++index) lanes[index] = index < count ? from[index * stride] : T();
    return lanes;
}

template <int N, class T> __device__ inline void store(T* to, i64 stride, int count, Lanes<T, N> lanes) {
    if (stride == 1 && count == N && (i64)to % alignof(Lanes<T, N>) == 0) {
        *(Lanes<T, N>*)to = lanes;
        return;
    }
#pragma unroll
    for (int index = 0; index < N; ++index)
        if (index < count) to[index * stride] = lanes[index];
}

template <class T> __device__ inline void add_at(T* to, T value) { atomicAdd(to, value); }
__device__ inline void add_at(i64* to, i64 value) { atomicAdd((u64*)to, (u64)value); }

template <int BYTES> struct Word { typedef unsigned Bits; };
template <> struct Word<8> { typedef u64 Bits; };

// Any accumulator's step as an atomic one. It tries again if another thread has written in between.
template <class T, class A> __device__ inline void merge_at(T* to, A update) {
    typedef typename Word<sizeof(T)>::Bits Bits;
    for (Bits seen = *(volatile Bits*)to;;) {
        T element;
        memcpy(&element, &seen, sizeof(T));
        A total = {(decltype(update.value))element};
        total.merge(update);
        element = (T)total.result();
        Bits wanted, expected = seen;
        memcpy(&wanted, &element, sizeof(T));
        if (wanted == expected || (seen = atomicCAS((Bits*)to, expected, wanted)) == expected) return;
    }
}

// The control block's first word leads to this. `record` is on the host, which reads it after a wait.
struct ErrorSlot {
    u64 failed;
    i64* record;
};

__device__ inline ErrorSlot* error_slot(i64 control) { return *(ErrorSlot**)control; }

__device__ inline bool check(bool valid, i64 index, i64 limit, i64 control, i64 number) {
    if (!valid && atomicCAS(&error_slot(control)->failed, 0ull, 1ull) == 0) {
        volatile i64* record = error_slot(control)->record;
        record[1] = index;
        record[2] = limit;
        __threadfence_system();
        record[0] = number;
    }
    return valid;
}

#ifdef __CUDACC__
// The shared memory whose size the launch gives.
__device__ inline char* dynamic_shared() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

__device__ inline float from_float16(bits16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

__device__ inline bits16 to_float16(float value) {
    bits16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif

__device__ inline float from_bfloat16(bits16 half) { return __uint_as_float((unsigned)half << 16); }

__device__ inline bits16 to_bfloat16(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

template <class T, class F> __device__ inline T same_bits(F value) {
    static_assert(sizeof(T) == sizeof(F), "a bitcast keeps the width");
    T result;
    memcpy(&result, &value, sizeof(T));
    return result;
}

template <class T, class F> __device__ inline T saturate(F value, T lowest, T highest) {
    return value != value ? T(0) : value >= (F)highest ? highest : value <= (F)lowest ? lowest : (T)value;
}

// CUDA's own miss some exact powers by a unit in the last place, which floor or ceil then makes a whole one.
__device__ inline double exact_log2(double x) {
    double result = log2(x), whole = rint(result);
    return fabs(whole) < 1024 && ldexp(1.0, (int)whole) == x ? whole : result;
}

__device__ inline double exact_log10(double x) {
    double result = log10(x), whole = rint(result), power = rint(exp10(fabs(whole)));
    return (whole < 0 ? 1 / power : power) == x ? whole : result;
}

// A negative exponent gives the true result rounded towards zero.
template <class T> __device__ inline T integer_power(T base, T exponent) {
    if (exponent < 0 && (base > 1 || base < -1)) return 0;
    u64 result = 1, square = base;
    for (u64 bits = exponent; bits; bits >>= 1, square *= square)
        if (bits & 1) result *= square;
    return (T)result;
}

// CUDA's own misses some whole results by a unit in the last place, which a cast to an integer then makes a
// whole one. Such a result is also a whole power of a whole number, as 4^5.5 and 0.5^-11 are 2^11.
template <class T> __device__ inline T exact_pow(T x, T y) {
    T result = pow(x, y), size = fabs(result);
    if (!(size > T(1.5) && size < T(9e18)) || y * 32 != rint(y * 32)) return result;
    int exponent;
    if (y < 0 && fabs(frexp(x, &exponent)) == T(0.5)) x = 1 / x, y = -y;
    while (y != rint(y)) {
        T root = rint(sqrt(x));
        if (root * root != x) return result;
        x = root, y *= 2;
    }
    return y > 0 && x == rint(x) ? (T)integer_power((i64)x, (i64)y) : result;
}

// Accumulators. float32 is summed in double, and double with its rounding errors beside it.

template <class T> struct Sum {
    T value;
    __device__ void merge(Sum other) { value += other.value; }
    __device__ T result() const { return value; }
};

template <class T> struct Product {
    T value;
    __device__ void merge(Product other) { value *= other.value; }
    __device__ T result() const { return value; }
};

struct CompensatedSum {
    double value, lost;
    __device__ void merge(CompensatedSum other) {
        double total = value + other.value, from_other = total - value;
        lost += other.lost + ((value - (total - from_other)) + (other.value - from_other));
        value = total;
    }
    __device__ double result() const { return value - value == 0 ? value + lost : value; }
};

template <class T, bool IS_MAX> struct Extreme {
    T value;
    __device__ void merge(Extreme other) {
        if (!(value != value || (IS_MAX ? value > other.value : value < other.value))) value = other.value;
    }
    __device__ T result() const { return value; }
};

// The hardware's atomic sum flushes subnormal floats to zero. That can change only a sum with so small a term.
__device__ inline void add_at(float* to, float value) {
    if (fabsf(value) < 0x1p-100f) merge_at(to, Sum<float>{value});
    else atomicAdd(to, value);
}

// The threads of a block that reduce one item together. Their number is a power of two.
struct Team {
    int member, size, spacing;
};

// Leaves every member with the team's total, merged in a fixed order.
template <class A, int N> __device__ inline void merge_team(A (&totals)[N], Team team, void* shared) {
    if (team.size == 1) return;
    int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
    A* slots = (A*)shared + thread;
    for (int distance = team.size; distance > 0; distance /= 2) {
        if (team.member < distance) {
#pragma unroll
            for (int lane = 0; lane < N; ++lane) {
                if (distance < team.size) totals[lane].merge(slots[lane * threads + distance * team.spacing]);
                slots[lane * threads] = totals[lane];
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int lane = 0; lane < N; ++lane) totals[lane] = slots[lane * threads - team.member * team.spacing];
    __syncthreads();
}

// A long reduction is cut into gridDim.y parts. Each leaves its totals in scratch memory, and the block
// that finishes last merges them in their fixed order. Only that block gets true.
__device__ inline bool is_last_part(i64 counters) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    // atomicInc wraps round to 0, ready for the next launch.
    if (threadIdx.x + threadIdx.y == 0)
        is_last = atomicInc((unsigned*)counters + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
    __syncthreads();
    __threadfence();
    return is_last;
}

template <class A, int N> __device__ inline void leave_part(A (&totals)[N], Team team, A* parts) {
    if (team.member == 0)
        for (int lane = 0; lane < N; ++lane) parts[blockIdx.y * N + lane] = totals[lane];
}

template <class A, int N>
__device__ inline void merge_parts(A (&totals)[N], A nothing, Team team, const A* parts, void* shared) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
        totals[lane] = nothing;
        for (int part = team.member; part < gridDim.y; part += team.size) totals[lane].merge(parts[part * N + lane]);
    }
    merge_team(totals, team, shared);
}
