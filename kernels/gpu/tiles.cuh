// Matrix multiplication by one warp, on tiles in shared memory and in registers.
//
// 16-bit floats go through the tensor cores. float32 uses plain multiply-adds, since the tensor cores would
// round it. Both leave their sums in the same registers, so a kernel is written once for both.
#ifndef TILES_CUH
#define TILES_CUH

constexpr unsigned WHOLE_WARP = 0xFFFFFFFF;

// How a tensor's elements are stored, and how a tile in shared memory holds them.
struct Float32 {
    typedef float Stored, Shared;
    static __device__ float widen(float x) { return x; }
    static __device__ float narrow(float x) { return x; }
};

// `Shared` is float on a GPU older than compute capability 8.0, which lacks the instructions below.
template <bool IS_BFLOAT16, class S> struct Half {
    typedef bits16 Stored;
    typedef S Shared;
    static constexpr bool is_bfloat16 = IS_BFLOAT16;
    static __device__ float widen(bits16 x) { return IS_BFLOAT16 ? from_bfloat16(x) : from_float16(x); }
    static __device__ bits16 narrow(float x) { return IS_BFLOAT16 ? to_bfloat16(x) : to_float16(x); }
};

#ifdef __CUDACC__
// Starts a copy of 16 bytes to shared memory. The thread's copies are done after its `finish_copies`.
__device__ inline void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from) : "memory");
#else
    *(Lanes<unsigned, 4>*)to = *(const Lanes<unsigned, 4>*)from;
#endif
}

__device__ inline void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// A warp loads four 8 x 8 matrices from shared memory. Lane 8m + r gives the address of row r of matrix m. Lane
// 4r + c gets, in word m, elements 2c and 2c + 1 of that row, or of column r if it `TRANSPOSES`.
template <bool TRANSPOSES> __device__ inline void load_matrices(unsigned (&words)[4], const bits16* row) {
    const unsigned address = __cvta_generic_to_shared(row);
    if constexpr (TRANSPOSES)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

// A warp adds the product of a 16 x 16 and a 16 x 8 matrix to `sums`, which are laid out as in a `WarpTile`.
// `left` has the quarters in the order of `load_square`. `top` and `bottom` are the second matrix's halves,
// each transposed.
template <bool IS_BFLOAT16>
__device__ inline void multiply_matrices(float (&sums)[4], const unsigned (&left)[4], unsigned top, unsigned bottom) {
#define MMA(TYPE)                                                                                              \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                  \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(top), "r"(bottom))
    if constexpr (IS_BFLOAT16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

// The instruction takes the word's high half first.
template <bool IS_BFLOAT16> __device__ inline unsigned round_pair(float low, float high) {
    unsigned pair;
    if constexpr (IS_BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

template <class T> struct Matrix {
    T* first;
    i64 rows, columns, row_stride, column_stride;
    __device__ T& at(i64 row, i64 column) const { return first[row * row_stride + column * column_stride]; }
};

// The number from 0 to `most` that is nearest to `count`.
__device__ inline int clamped(i64 count, int most) { return count < 0 ? 0 : count < most ? count : most; }

// 16 rows of float32, spread over a warp's registers. Each group of four lanes holds two rows, 8 apart, and
// each lane two adjacent elements of every 8 columns of those.
template <int COLUMNS> struct WarpTile {
    float at[COLUMNS / 8][4] = {};

    static __device__ int row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }

    // Calls `visit(element, half, column, index)` for each element of the thread. It lies in `row(half)`.
    template <class Visit> __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (int index = 0; index < COLUMNS / 2; ++index)
            visit(at[index / 4][index % 4], index % 4 / 2, index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2, index);
    }

    __device__ float& operator[](int index) { return at[index / 4][index % 4]; }

    // Writes the elements that lie inside `matrix` to its rows from `top` and columns from `left`.
    template <class Type>
    __device__ __forceinline__ void write(const Matrix<typename Type::Stored>& matrix, i64 top, i64 left) {
        const int rows = clamped(matrix.rows - top, 16), columns = clamped(matrix.columns - left, COLUMNS);
        each([&](float& x, int half, int column, int index) {
            if (index % 2 || row(half) >= rows || column >= columns) return;
            const Lanes<typename Type::Stored, 2> pair = {Type::narrow(x), Type::narrow((*this)[index + 1])};
            store(&matrix.at(top + row(half), left + column), 1, columns - column < 2 ? 1 : 2, pair);
        });
    }
};

// These two combine the values of the four lanes that hold one row of a `WarpTile`.
__device__ inline float row_maximum(float x) {
    x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}

__device__ inline float row_total(float x) {
    x += __shfl_xor_sync(WHOLE_WARP, x, 1);
    return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

// Rows in shared memory. Each has 16 spare bytes, so that 8 rows in succession begin in different banks.
template <class Type, int ROWS, int COLUMNS> struct alignas(16) SharedTile {
    typedef typename Type::Stored Stored;
    typedef typename Type::Shared Shared;
    static constexpr bool uses_tensor_cores = sizeof(Shared) == 2;
    static constexpr int RUN = 16 / sizeof(Shared);
    Shared at[ROWS][COLUMNS + RUN];

    // The whole block starts to copy the part of `matrix` from row `top` and column `left`, with zeros for what
    // lies outside the matrix. The tile is ready after `finish_copies` and a barrier.
    template <int THREADS>
    __device__ __forceinline__ void start_filling(const Matrix<Stored>& matrix, i64 top, i64 left) {
        constexpr int RUNS = COLUMNS / RUN, STEP = THREADS / RUNS;
        const int column = threadIdx.x % RUNS * RUN, rows = clamped(matrix.rows - top, ROWS);
        const int count = clamped(matrix.columns - left - column, RUN);
        const Stored* from = &matrix.at(top + threadIdx.x / RUNS, left + column);
        const bool is_plain = sizeof(Stored) == sizeof(Shared) && count == RUN && matrix.column_stride == 1 &&
                              ((i64)from | matrix.row_stride * sizeof(Stored)) % 16 == 0;
#pragma unroll 1
        for (int row = threadIdx.x / RUNS; row < ROWS; row += STEP, from += STEP * matrix.row_stride) {
            if (is_plain && row < rows) {
                start_copy(&at[row][column], from);
                continue;
            }
            Lanes<Shared, RUN> run = {};
#pragma unroll
            for (int index = 0; index < RUN; ++index) {
                if (row >= rows || index >= count) continue;
                if constexpr (uses_tensor_cores) run[index] = from[index * matrix.column_stride];
                else run[index] = Type::widen(from[index * matrix.column_stride]);
            }
            *(Lanes<Shared, RUN>*)&at[row][column] = run;
        }
    }

    // The 16 x 16 part from row `top` and column `left`. The words have its top left, bottom left, top right and
    // bottom right quarters. `TRANSPOSES` turns each quarter, but keeps that order.
    template <bool TRANSPOSES>
    __device__ __forceinline__ void load_square(unsigned (&words)[4], int top, int left) const {
        load_matrices<TRANSPOSES>(words, &at[top + threadIdx.x % 16][left + threadIdx.x % 32 / 16 * 8]);
    }

    template <int N> __device__ Lanes<float, N> run_at(int row, int column) const {
        return *(const Lanes<float, N>*)&at[row][column];
    }
};

// Adds to `sums` the dot products of 16 rows of `left`, from `top` on, with all the rows of `right`.
template <class Type, int LEFT_ROWS, int ROWS, int DEPTH>
__device__ __forceinline__ void add_dot_products(WarpTile<ROWS>& sums, const SharedTile<Type, LEFT_ROWS, DEPTH>& left,
                                                 int top, const SharedTile<Type, ROWS, DEPTH>& right) {
    if constexpr (SharedTile<Type, ROWS, DEPTH>::uses_tensor_cores) {
#pragma unroll
        for (int step = 0; step < DEPTH; step += 16) {
            unsigned own[4], other[4];
            left.template load_square<false>(own, top, step);
#pragma unroll
            for (int row = 0; row < ROWS; row += 16) {
                right.template load_square<false>(other, row, step);
                multiply_matrices<Type::is_bfloat16>(sums.at[row / 8], own, other[0], other[2]);
                multiply_matrices<Type::is_bfloat16>(sums.at[row / 8 + 1], own, other[1], other[3]);
            }
        }
    } else {
#pragma unroll 2
        for (int step = 0; step < DEPTH; step += 4) {
            Lanes<float, 4> own[] = {left.template run_at<4>(top + sums.row(0), step),
                                     left.template run_at<4>(top + sums.row(1), step)};
            sums.each([&](float& sum, int half, int column, int) {
                Lanes<float, 4> other = right.template run_at<4>(column, step);
#pragma unroll
                for (int index = 0; index < 4; ++index) sum = fmaf(own[half][index], other[index], sum);
            });
        }
    }
}

// Adds `weights` times `rows` to `sums`. The tensor cores take the weights rounded to 16 bits.
template <class Type, int ROWS, int COLUMNS>
__device__ __forceinline__ void add_weighted_rows(WarpTile<COLUMNS>& sums, const WarpTile<ROWS>& weights,
                                                  const SharedTile<Type, ROWS, COLUMNS>& rows) {
    if constexpr (SharedTile<Type, ROWS, COLUMNS>::uses_tensor_cores) {
#pragma unroll
        for (int row = 0; row < ROWS; row += 16) {
            unsigned own[4], other[4];
#pragma unroll
            for (int word = 0; word < 4; ++word) {
                const float(&four)[4] = weights.at[row / 8 + word / 2];
                own[word] = round_pair<Type::is_bfloat16>(four[word % 2 * 2], four[word % 2 * 2 + 1]);
            }
#pragma unroll
            for (int column = 0; column < COLUMNS; column += 16) {
                rows.template load_square<true>(other, row, column);
                multiply_matrices<Type::is_bfloat16>(sums.at[column / 8], own, other[0], other[1]);
                multiply_matrices<Type::is_bfloat16>(sums.at[column / 8 + 1], own, other[2], other[3]);
            }
        }
    } else {
        // Each of the four lanes that hold a row hands its weights to the others in turn.
#pragma unroll 1
        for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
            for (int index = 0; index < ROWS / 4; ++index) {
                const int lane = threadIdx.x % 32 / 4 * 4 + holder, row = index / 2 * 8 + holder * 2 + index % 2;
                const float upper = __shfl_sync(WHOLE_WARP, weights.at[index / 2][index % 2], lane);
                const float lower = __shfl_sync(WHOLE_WARP, weights.at[index / 2][index % 2 + 2], lane);
                sums.each([&](float& sum, int half, int column, int position) {
                    Lanes<float, 2> pair = rows.template run_at<2>(row, column - position % 2);
                    sum = fmaf(half ? lower : upper, pair[position % 2], sum);
                });
            }
        }
    }
}

#endif
