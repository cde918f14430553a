// Running sums and their like, and the positions of a mask's true elements, in an order that the sizes fix.
//
// A line is one column of one member of the batch. A team of threads walks along it, ITEMS elements to a
// thread. Where lines are too few to fill the GPU, each is cut into parts, one for each blockIdx.y: one launch
// leaves the parts' totals, and in a second each team starts from the totals of the parts before its own.
//
// An accumulator's `merge` takes in what comes later. None needs a neutral value.

#ifndef OARLOCK_SCANS
#define OARLOCK_SCANS

namespace scans {

constexpr int THREADS = 256, ITEMS = 4;

// A product with a wide exponent. The product of a part of a line may overflow where no running product does,
// as after a zero, and that would give NaN.
struct ScaledProduct {
    double fraction;
    i64 exponent;
    __device__ static ScaledProduct of(double value, i64 scale = 0) {
        int exponent = 0;
        const double fraction = frexp(value, &exponent);
        return {fraction, scale + exponent};
    }
    __device__ void merge(ScaledProduct later) { *this = of(fraction * later.fraction, exponent + later.exponent); }
    __device__ double result() const {
        return ldexp(fraction, int(exponent < -4096 ? -4096 : exponent > 4096 ? 4096 : exponent));
    }
};

// The function from the result before some elements to the result after them: value + factor * before.
struct Linear {
    double value;
    ScaledProduct factor;
    __device__ void merge(Linear later) {
        ScaledProduct carried = ScaledProduct::of(value);
        carried.merge(later.factor);
        value = later.value + carried.result();
        factor.merge(later.factor);
    }
    __device__ double result() const { return value; }
};

struct LogSumExp {
    double value;
    __device__ void merge(LogSumExp later) {
        // Equal infinities have no difference.
        const double distance = value == later.value ? 0 : fabs(value - later.value);
        value = fmax(value, later.value) + log1p(exp(-distance));
    }
    __device__ double result() const { return value; }
};

template <class T, bool IS_MAX> struct LastExtreme {
    T value;
    i64 position;
    __device__ void merge(LastExtreme later) {
        if (later.value != later.value || (IS_MAX ? later.value >= value : later.value <= value)) *this = later;
    }
    __device__ i64 result() const { return position; }
};

// The members of a team are `spacing` threads apart, and the threads between them take the next lines.
struct Layout {
    i64 lines, length, columns, team_size, spacing, part_length;
    bool only_totals;
};

// A thread's place in the launch. The block's last lines may not exist.
struct Walker {
    Team team;
    i64 line;
    bool exists;
    __device__ explicit Walker(const Layout& layout) {
        const int thread = threadIdx.x, size = layout.team_size, spacing = layout.spacing;
        team = {thread / spacing % size, size, spacing};
        line = (i64)blockIdx.x * (THREADS / size) + thread / (spacing * size) * spacing + thread % spacing;
        exists = line < layout.lines;
    }
};

// Scans the steps from `first` to `end`, which are the same in the whole block. `carry` is the total of the
// steps before, if there are any, and becomes the total up to `end`. `read(step, count, items)` gives a thread
// its elements, and `write` gets their running totals in the same way.
template <class A, class Read, class Write>
__device__ __forceinline__ void walk(
    const Walker& walker, i64 first, i64 end, A& carry, bool has_carry, A* shared, Read read, Write write
) {
    const int thread = threadIdx.x, member = walker.team.member, spacing = walker.team.spacing;
    const int tile = walker.team.size * ITEMS;
    for (; first < end; first += tile, has_carry = true) {
        const int in_tile = end - first < tile ? end - first : tile, left = in_tile - member * ITEMS;
        const int count = !walker.exists || left < 0 ? 0 : left < ITEMS ? left : ITEMS;
        A items[ITEMS];
        read(first + member * ITEMS, count, items);
        A total = items[0];
        if (member == 0 && has_carry) total = carry, total.merge(items[0]);
#pragma unroll
        for (int item = 1; item < ITEMS; ++item)
            if (item < count) total.merge(items[item]);
        // The members' running totals, by doubling. Steps use the two halves of `shared` in turn.
        int slot = thread;
        shared[slot] = total;
        __syncthreads();
        for (int distance = 1; distance < walker.team.size; distance *= 2) {
            if (member >= distance) {
                A earlier = shared[slot - distance * spacing];
                earlier.merge(total);
                total = earlier;
            }
            shared[slot ^= THREADS] = total;
            __syncthreads();
        }
        A running = member ? shared[slot - spacing] : carry;
        carry = shared[slot + ((in_tile - 1) / ITEMS - member) * spacing];
        __syncthreads();
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            if (item || member || has_carry) running.merge(items[item]);
            else running = items[0];
            items[item] = running;
        }
        write(first + member * ITEMS, count, items);
    }
}

// The block's work in either launch. In the one that writes, it returns the total up to the end of its part.
template <class A, class Read, class Write>
__device__ __forceinline__ A scan_part(const Layout& layout, const Walker& walker, A* totals, Read read, Write write) {
    __shared__ A shared[2 * THREADS];
    const i64 part = blockIdx.y, parts_before = layout.only_totals ? 0 : part;
    const i64 first = part * layout.part_length;
    const i64 end = layout.length - first < layout.part_length ? layout.length : first + layout.part_length;
    A carry = {};
    auto read_totals = [&](i64 step, int count, A* items) {
#pragma unroll
        for (int item = 0; item < ITEMS; ++item)
            items[item] = item < count ? totals[(step + item) * layout.lines + walker.line] : A{};
    };
    walk(walker, 0, parts_before, carry, false, shared, read_totals, [](i64, int, A*) {});
    auto write_if_wanted = [&](i64 step, int count, A* items) {
        if (!layout.only_totals) write(step, count, items);
    };
    walk(walker, first, end, carry, parts_before > 0, shared, read, write_if_wanted);
    if (layout.only_totals && walker.exists && walker.team.member == 0)
        totals[part * layout.lines + walker.line] = carry;
    return carry;
}

// `start(element, factor, step)` is the accumulator of one element.
template <class T, class R, class Start>
__device__ __forceinline__ void scan(
    const Layout& layout, const T* elements, const T* factors, R* result, i64 scratch, bool reverse, bool exclusive,
    Start start
) {
    typedef decltype(start(T(), T(), 0)) A;
    const Walker walker(layout);
    const i64 length = layout.length, columns = layout.columns, stride = reverse ? -columns : columns;
    const i64 origin = (walker.line / columns * length + (reverse ? length - 1 : 0)) * columns + walker.line % columns;
    auto read = [&](i64 step, int count, A* items) {
        auto own = load<ITEMS>(elements + origin + step * stride, stride, count);
        auto scales = load<ITEMS>(factors + origin + step * stride, stride, count);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) items[item] = start(own[item], scales[item], step + item);
    };
    auto write = [&](i64 step, int count, A* items) {
        Lanes<R, ITEMS> lanes;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) lanes[item] = (R)items[item].result();
        // An exclusive sum is an inclusive one that is written one place later.
        if (exclusive && count) {
            if (step == 0) result[origin] = 0;
            count -= step + count == length;
            ++step;
        }
        store(result + origin + step * stride, stride, count, lanes);
    };
    scan_part(layout, walker, (A*)scratch, read, write);
}

// The running count of true elements says where each one's position goes. The mask is one line.
__device__ __forceinline__ void find_true(const Layout& layout, const bool* mask, i64* result, i64 scratch, u64 room) {
    const Walker walker(layout);
    Lanes<unsigned char, ITEMS> own;
    auto read = [&](i64 step, int count, Sum<u64>* items) {
        own = load<ITEMS>((const unsigned char*)mask + step, 1, count);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) items[item] = {own[item] != 0};
    };
    auto write = [&](i64 step, int, Sum<u64>* items) {
#pragma unroll
        for (int item = 0; item < ITEMS; ++item)
            if (own[item] && items[item].value <= room) result[items[item].value - 1] = step + item;
    };
    const u64 found = scan_part(layout, walker, (Sum<u64>*)scratch, read, write).value;
    if (!layout.only_totals && blockIdx.y == gridDim.y - 1 && walker.exists)
        for (u64 index = found + walker.team.member; index < room; index += walker.team.size) result[index] = 0;
}

}  // namespace scans

#endif
