// Brings operands into the type that a matrix product takes.

// The values that share one scale, wherever they are kept in 8 bits.
constexpr u32 BYTE_BLOCK = 256;

DEVICE u16 narrowed(float value, u32 kind) {
    if (kind == F16) return to_half(value);
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 narrowed_pair(float low, float high, u32 kind) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    if (kind == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrowed(low, kind) | (u32)narrowed(high, kind) << 16;
#endif
}

DEVICE float read_as(const void* from, u32 kind, size_t index) {
    if (kind == F32) return ((const float*)from)[index];
    u16 bits = ((const u16*)from)[index];
    return kind == F16 ? from_half(bits) : __uint_as_float((u32)bits << 16);
}

DEVICE void write_as(void* to, u32 kind, size_t index, float value) {
    if (kind == F32) ((float*)to)[index] = value;
    else ((u16*)to)[index] = narrowed(value, kind);
}

// With `rows`, it copies those rows of `cols` values each. One that is not among the `row_count` gives NaN.
KERNEL convert(const void* from, u32 from_kind, const u32* rows, u32 row_count, u32 cols, void* to, u32 to_kind, u32 count) {
    u32 i = element();
    if (i >= count) return;
    if (!rows) return write_as(to, to_kind, i, read_as(from, from_kind, i));
    u32 row = rows[i / cols];
    write_as(to, to_kind, i, row < row_count ? read_as(from, from_kind, (size_t)row * cols + i % cols) : NAN);
}

// What a quantized weight's bytes mean. `table` has the one or two values of each byte. With `scale_codes`, the scales
// are in 8 bits themselves.
struct Codes {
    const float *table, *scales;
    const u8* scale_codes;
    const float* book;
    float offset;

    DEVICE float scale(u32 block) const { return scale_codes ? book[scale_codes[block]] * scales[block / BYTE_BLOCK] + offset : scales[block]; }
};

// A thread for each byte, which stands for `per_byte` values.
KERNEL dequantize(const u8* bytes, Codes codes, u32 per_byte, u32 bytes_per_scale, void* to, u32 kind, u32 count) {
    u32 i = element();
    if (i >= count) return;
    float scale = codes.scale(i / bytes_per_scale);
    const float* values = codes.table + bytes[i] * per_byte;
    if (per_byte == 2 && kind != F32) {
        ((u32*)to)[i] = narrowed_pair(values[0] * scale, values[1] * scale, kind);
    } else {
        for (u32 j = 0; j < per_byte; j++) write_as(to, kind, (size_t)i * per_byte + j, values[j] * scale);
    }
}
