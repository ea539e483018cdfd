#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
#define DEVICE __device__ __forceinline__

#if WIDE
typedef long long Index;
#else
typedef int Index;
#endif

// Unlike fmaxf and fminf, these keep a NaN.
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }
