// A merge sort that keeps only the wanted ranks, and binary search.
//
// Each launch cuts every row into spans, puts each span in order, and writes its first entries as a run. The
// runs, end to end, are the row of the next launch. `sort_tiles` takes spans in any order that fit in shared
// memory, and `merge_runs` takes spans of any size that are two runs.

#ifndef OARLOCK_SORTING
#define OARLOCK_SORTING

namespace sorting {

// A thread holds ITEMS entries. That number is odd, so that threads meet in different banks of shared memory.
constexpr int THREADS = 256, ITEMS = 9, TILE = THREADS * ITEMS;

template <class T> __device__ inline T least(T first, T second) { return second < first ? second : first; }

// An unsigned integer in the elements' order. The two zeros are equal, and every NaN is the largest key.
template <class T> __device__ inline typename Word<sizeof(T)>::Bits key_of(T element) {
    typedef typename Word<sizeof(T)>::Bits Bits;
    const Bits sign = Bits(1) << (8 * sizeof(Bits) - 1);
    if constexpr (T(0.25) != T(0.5)) {  // Only floats tell these apart.
        const Bits bits = same_bits<Bits>(element);
        return element != element ? ~Bits(0) : element < 0 ? ~bits : bits | sign;
    } else {
        return T(-1) < T(0) ? Bits(element) ^ sign : Bits(element);
    }
}

// Positions break ties, so any method of sorting entries is stable. The key is the more significant half.
template <class Bits> struct alignas(2 * sizeof(Bits)) Entry {
    Bits position, key;
    __device__ bool operator<(Entry other) const {
        if constexpr (sizeof(Entry) == 8) return same_bits<u64>(*this) < same_bits<u64>(other);
        else return (key < other.key) | ((key == other.key) & (position < other.position));
    }
    // It comes after every real entry.
    __device__ static Entry padding() { return {~Bits(0), ~Bits(0)}; }
};

template <class E> __device__ inline E entry_or_padding(const E* run, int count, int index) {
    return index < count ? run[index] : E::padding();
}

// One launch. It reads `elements` if it is the first, and otherwise `source`. It writes `result` if it is the
// last, which leaves out the ranks before `start`, and otherwise `target`.
template <class T, class Bits> struct Pass {
    typedef Entry<Bits> E;
    const T* elements;
    const E* source;
    E* target;
    i64* result;
    i64 rows, length, span, run, next_length, start;
    bool descending, is_first;

    __device__ i64 spans() const { return (length + span - 1) / span; }

    // Every `stride`th entry of a row from `first` on, and padding from `end` on. All the loads start before
    // any value is used, so that the thread waits for memory only once.
    __device__ __forceinline__ void read(i64 row, i64 first, i64 end, int stride, E (&items)[ITEMS]) const {
        if (is_first) {
            T own[ITEMS];
#pragma unroll
            for (int item = 0; item < ITEMS; ++item)
                own[item] = elements[row * length + least(first + item * stride, end - 1)];
#pragma unroll
            for (int item = 0; item < ITEMS; ++item)
                items[item] = {Bits(first + item * stride), key_of(own[item]) ^ (descending ? ~Bits(0) : 0)};
        } else {
#pragma unroll
            for (int item = 0; item < ITEMS; ++item)
                items[item] = source[row * length + least(first + item * stride, end - 1)];
        }
#pragma unroll
        for (int item = 0; item < ITEMS; ++item)
            if (first + item * stride >= end) items[item] = E::padding();
    }

    __device__ void write(i64 row, i64 position, E entry) const {
        if (length > span) target[row * next_length + position] = entry;
        else if (position >= start) result[row * (next_length - start) + position - start] = entry.position;
    }
};

// The entries from `rank` on in the merge of two runs.
template <class E>
__device__ __forceinline__ void merge_from(
    int rank, const E* left, int left_count, const E* right, int right_count, E (&items)[ITEMS]
) {
    int low = rank > right_count ? rank - right_count : 0, high = least(rank, left_count);
    while (low < high) {
        const int middle = (low + high) / 2;
        if (left[middle] < right[rank - 1 - middle]) low = middle + 1;
        else high = middle;
    }
    int in_left = low, in_right = rank - low;
    E first = entry_or_padding(left, left_count, in_left), second = entry_or_padding(right, right_count, in_right);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
        // One load serves both cases, so that the warp does not diverge.
        const bool takes_left = first < second;
        items[item] = takes_left ? first : second;
        in_left += takes_left, in_right += !takes_left;
        const E next = entry_or_padding(
            takes_left ? left : right, takes_left ? left_count : right_count, takes_left ? in_left : in_right
        );
        if (takes_left) first = next;
        else second = next;
    }
}

// How many of the first `rank` entries in the merge of two long runs are from the left one. A whole warp
// searches, at 32 places at once, since each step waits for global memory.
template <class E>
__device__ __forceinline__ i64 split_at(i64 rank, const E* left, i64 left_count, const E* right, i64 right_count) {
    i64 low = rank > right_count ? rank - right_count : 0, high = least(rank, left_count);
    while (low < high) {
        const i64 step = (high - low + 31) / 32, probe = low + (threadIdx.x % 32 + 1) * step - 1;
        low += step * __popc(__ballot_sync(~0u, probe < high && left[probe] < right[rank - 1 - probe]));
        high = least(high, low + step - 1);
    }
    return low;
}

template <class E> __device__ __forceinline__ void put(E* to, const E (&items)[ITEMS]) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) to[item] = items[item];
}

// A team of span / ITEMS threads, which is a power of two, sorts each span.
template <class P, class E> __device__ __forceinline__ void sort_tiles(const P& pass, E* shared) {
    const int thread = threadIdx.x, team = int(pass.span) / ITEMS, member = thread % team, run = pass.run;
    const i64 number = (i64)blockIdx.x * (THREADS / team) + thread / team;
    const i64 row = number / pass.spans(), span = number % pass.spans(), first = span * pass.span;
    const int count = least(pass.span, pass.length - first);
    E items[ITEMS];
    // Teams beyond the last row sort that one again, and write nothing.
    pass.read(least(row, pass.rows - 1), first + member, first + count, team, items);
    // An odd-even transposition sort, whose fixed indices keep the items in registers.
#pragma unroll
    for (int round = 0; round < ITEMS; ++round)
#pragma unroll
        for (int item = round % 2; item + 1 < ITEMS; item += 2) {
            const E one = items[item], other = items[item + 1];
            if (other < one) items[item] = other, items[item + 1] = one;
        }
    put(shared + thread * ITEMS, items);
    __syncthreads();
    // Each round merges the entries of `group` threads. If few ranks are wanted, fewer workers do that. They
    // are the block's first threads, so that the other warps have nothing to do.
    for (int group = 2; group <= team; group *= 2) {
        const int half = group / 2 * ITEMS, kept = least(half, run);
        const int workers = least(group, (run + ITEMS - 1) / ITEMS);
        const int origin = thread / workers * group * ITEMS, rank = thread % workers * ITEMS;
        if (origin < TILE) merge_from(rank, shared + origin, kept, shared + origin + half, kept, items);
        __syncthreads();
        if (origin < TILE) put(shared + origin + rank, items);
        __syncthreads();
    }
    for (int rank = member; row < pass.rows && rank < least(count, run); rank += team)
        pass.write(row, span * run + rank, shared[(thread - member) * ITEMS + rank]);
}

// A block makes one tile of a run, from the parts of the span's two halves that belong there.
template <class P, class E> __device__ __forceinline__ void merge_runs(const P& pass, E* shared) {
    __shared__ i64 splits[2];
    const int thread = threadIdx.x;
    const i64 tiles = (pass.run + TILE - 1) / TILE, number = blockIdx.x / tiles;
    const i64 row = number / pass.spans(), span = number % pass.spans();
    const i64 both = least(pass.span, pass.length - span * pass.span), left_count = least(both, pass.span / 2);
    const i64 first = blockIdx.x % tiles * TILE, end = least(first + TILE, least(both, pass.run));
    if (first >= end) return;
    const E *left = pass.source + row * pass.length + span * pass.span, *right = left + left_count;
    if (thread < 64) {
        const i64 split = split_at(thread < 32 ? first : end, left, left_count, right, both - left_count);
        if (thread % 32 == 0) splits[thread / 32] = split;
    }
    __syncthreads();
    const int count = end - first, from_left = splits[1] - splits[0];
    left += splits[0], right += first - splits[0];
    E items[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
        const int index = least(item * THREADS + thread, count - 1);
        items[item] = *(index < from_left ? left + index : right + (index - from_left));
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) shared[item * THREADS + thread] = items[item];
    __syncthreads();
    merge_from(thread * ITEMS, shared, from_left, shared + from_left, count - from_left, items);
    __syncthreads();
    put(shared + thread * ITEMS, items);
    __syncthreads();
    for (int index = thread; index < count; index += THREADS)
        pass.write(row, span * pass.run + first + index, shared[index]);
}

template <class T, class Bits> __device__ __forceinline__ void sort(const Pass<T, Bits>& pass, bool merges) {
    __shared__ Entry<Bits> shared[TILE];
    if (merges) merge_runs(pass, shared);
    else sort_tiles(pass, shared);
}

// A thread for each of the `total` values, of which each row has `count`.
template <class T>
__device__ __forceinline__ void search(
    const T* sequences, const T* values, i64* result, i64 length, i64 count, i64 total, bool right
) {
    const i64 index = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (index >= total) return;
    const T* sequence = sequences + index / count * length;
    const auto sought = key_of(values[index]);
    i64 low = 0;
    for (i64 span = length; span > 0; span /= 2) {
        const i64 half = (span + 1) / 2;
        const auto key = key_of(sequence[low + half - 1]);
        if (right ? key <= sought : key < sought) low += half;
    }
    result[index] = low;
}

}  // namespace sorting

#endif
