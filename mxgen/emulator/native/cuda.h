// CUDA's built-ins for the host compiler. Every kernel starts with this, so it stays small and includes nothing.
#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __align__(n) alignas(n)
#define __builtin_assume(condition) ((condition) ? (void)0 : __trap())
#define EMU_INLINE __attribute__((always_inline)) inline

using emu_word = unsigned long long;
using size_t = unsigned long;

#define EMU_VECTORS(name, T)                                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(uchar, unsigned char)
EMU_VECTORS(ushort, unsigned short)
EMU_VECTORS(int, int)
EMU_VECTORS(uint, unsigned)
EMU_VECTORS(ulonglong, unsigned long long)
EMU_VECTORS(float, float)
struct uint3 {
    unsigned x, y, z;
};
constexpr int warpSize = 32;

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
void emu_execute(int statement, emu_word* operands);
emu_word emu_shuffle(int mode, unsigned mask, emu_word value, unsigned lane, unsigned clamp);
unsigned emu_reduce(int operation, unsigned mask, unsigned value);
void emu_begin_atomic(const void* at, void* old, int bytes), emu_end_atomic(void* at, const void* value, int bytes);
float emu_fmax(float, float), emu_fmin(float, float);
int printf(const char*, ...);

size_t __cvta_generic_to_shared(const void*);
void* __cvta_shared_to_generic(size_t);
void __syncthreads(), __syncwarp(unsigned mask = ~0u), __nanosleep(unsigned), __trap();
void __threadfence(), __threadfence_block();
int __syncthreads_count(int), __syncthreads_or(int), __syncthreads_and(int);
unsigned __byte_perm(unsigned, unsigned, unsigned), __brev(unsigned);
unsigned __vmaxu2(unsigned, unsigned), __vminu2(unsigned, unsigned), __vmaxu4(unsigned, unsigned);
#define EMU_ROUNDED(r) \
    float __fadd_##r(float, float), __fsub_##r(float, float), __fmul_##r(float, float), __fmaf_##r(float, float, float);
EMU_ROUNDED(rn)
EMU_ROUNDED(rz)
EMU_ROUNDED(ru)
EMU_ROUNDED(rd)
float __saturatef(float), __fdiv_rn(float, float), __frcp_rn(float), __fsqrt_rn(float), __frsqrt_rn(float);
int __float2int_rn(float), __float2int_rz(float);
float sqrtf(float), expf(float), exp2f(float), log2f(float), tanhf(float), rintf(float), floorf(float), ceilf(float);
float erff(float), truncf(float), copysignf(float, float), ldexpf(float, int);
}

#define __float_as_uint(...) __builtin_bit_cast(unsigned, (float)(__VA_ARGS__))
#define __float_as_int(...) __builtin_bit_cast(int, (float)(__VA_ARGS__))
#define __uint_as_float(...) __builtin_bit_cast(float, (unsigned)(__VA_ARGS__))
#define __int_as_float(...) __builtin_bit_cast(float, (int)(__VA_ARGS__))
#define fmaf __fmaf_rn
#define fmaxf emu_fmax
#define fminf emu_fmin
#define fabsf __builtin_fabsf
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
// The hardware approximates these, so their last bits may differ.
#define rsqrtf __frsqrt_rn
#define __expf expf
#define __fdividef __fdiv_rn

inline int abs(int a) { return a < 0 ? -a : a; }
inline int __clz(unsigned a) { return a ? __builtin_clz(a) : 32; }
inline unsigned __dp2a_lo(unsigned a, unsigned b, unsigned c) {
    return c + (a & 0xFFFF) * (b & 0xFF) + (a >> 16) * (b >> 8 & 0xFF);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned c) {
    for (int i = 0; i < 32; i += 8) c += (a >> i & 0xFF) * (b >> i & 0xFF);
    return c;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return emu_word(a) * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) {
    return (emu_word(high) << 32 | low) >> n % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) {
    return (emu_word(high) << 32 | low) << n % 32 >> 32;
}
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

#define EMU_LOAD(name)                         \
    template <class T> T name(const T* from) { \
        const T value = *from;                 \
        return value;                          \
    }
#define EMU_STORE(name) \
    template <class T, class V> void name(T* to, V value) { *to = value; }
EMU_LOAD(__ldg)
EMU_LOAD(__ldca)
EMU_LOAD(__ldcg)
EMU_LOAD(__ldcs)
EMU_LOAD(__ldcv)
EMU_LOAD(__ldlu)
EMU_STORE(__stcg)
EMU_STORE(__stcs)
EMU_STORE(__stwb)
EMU_STORE(__stwt)

// Threads take turns, so nothing comes between the two halves.
template <class T, class Update> T emu_atomic(T* at, Update update) {
    T old;
    emu_begin_atomic(at, &old, sizeof(T));
    const T value = update(old);
    emu_end_atomic(at, &value, sizeof(T));
    return old;
}
#define EMU_ATOMIC(name, update)                                               \
    template <class T, class V> T name(T* at, V operand) {                     \
        return emu_atomic(at, [value = T(operand)](T old) { return update; }); \
    }
EMU_ATOMIC(atomicAdd, old + value)
EMU_ATOMIC(atomicSub, old - value)
EMU_ATOMIC(atomicExch, value)
EMU_ATOMIC(atomicMax, max(old, value))
EMU_ATOMIC(atomicMin, min(old, value))
EMU_ATOMIC(atomicOr, old | value)
EMU_ATOMIC(atomicAnd, old& value)
EMU_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
template <class T, class A, class B> T atomicCAS(T* at, A expected, B value) {
    return emu_atomic(at, [=](T old) { return old == T(expected) ? T(value) : old; });
}

// The numbers are those of Shuffle and Reduction in machine.h.
#define EMU_SHUFFLE(name, mode, last)                                                   \
    template <class T> auto name(unsigned mask, T value, int lane, int width = 32) {    \
        union {                                                                         \
            emu_word bits;                                                              \
            decltype(+value) typed;                                                     \
        } word = {0};                                                                   \
        word.typed = value;                                                             \
        word.bits = emu_shuffle(mode, mask, word.bits, lane, (32 - width) << 8 | last); \
        return word.typed;                                                              \
    }
EMU_SHUFFLE(__shfl_sync, 0, 31)
EMU_SHUFFLE(__shfl_up_sync, 1, 0)
EMU_SHUFFLE(__shfl_down_sync, 2, 31)
EMU_SHUFFLE(__shfl_xor_sync, 3, 31)
template <class T> T __reduce_add_sync(unsigned mask, T value) { return emu_reduce(0, mask, value); }
template <class T> T __reduce_min_sync(unsigned mask, T value) { return emu_reduce(T(-1) < 0 ? 3 : 1, mask, value); }
template <class T> T __reduce_max_sync(unsigned mask, T value) { return emu_reduce(T(-1) < 0 ? 4 : 2, mask, value); }
inline unsigned __reduce_and_sync(unsigned mask, unsigned value) { return emu_reduce(5, mask, value); }
inline unsigned __reduce_or_sync(unsigned mask, unsigned value) { return emu_reduce(6, mask, value); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emu_reduce(7, mask, vote != 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
