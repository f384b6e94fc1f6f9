# Every instantiation of the portable attention kernels, in the columns of src/hopper/kernels.cmake.
# A plan takes the best that fits the card's shared memory, so each size has one within 99 KiB.
# General kernels also serve pages, FP8 caches and custom masks.
#
#              head value rows keys Q      K, V   Q is read  K, V load scores  emulated
#              size size            stages stages from       by
forward_kernel(64   64    128  64   1      1      shared     strides   plain   bf16 fp16)
forward_kernel(64   64    64   64   1      1      shared     gather    general bf16 fp16)
forward_kernel(128  128   128  64   1      1      shared     strides   plain   bf16)
forward_kernel(128  128   64   64   1      1      shared     gather    general bf16 fp16)
forward_kernel(192  128   128  48   1      1      shared     strides   plain   bf16)
forward_kernel(256  256   64   64   1      1      shared     strides   plain   bf16)
forward_kernel(256  256   64   32   1      1      shared     gather    general bf16 fp16)

#               head value rows columns row    column makes            scores  emulated
#               size size               stages stages
backward_kernel(64   64    64   64      1      2      Queries          plain   bf16 fp16)
backward_kernel(64   64    128  64      1      2      All              plain   bf16)
backward_kernel(64   64    64   64      1      2      KeysAndValues    plain   bf16 fp16)
backward_kernel(64   64    64   64      1      2      Queries          general bf16 fp16)
backward_kernel(64   64    64   32      1      2      KeysAndValues    general bf16 fp16)
backward_kernel(128  128   64   64      1      2      Queries          plain   bf16)
backward_kernel(128  128   128  64      1      2      All              plain   bf16)
backward_kernel(128  128   64   32      1      2      All              plain   bf16)
backward_kernel(128  128   64   32      1      2      KeysAndValues    plain   bf16)
backward_kernel(128  128   64   32      1      2      Queries          general bf16)
backward_kernel(128  128   64   16      1      2      KeysAndValues    general bf16)
backward_kernel(256  256   64   16      1      2      Queries          general bf16 fp16)
backward_kernel(256  256   64   64      1      2      All              plain   bf16)
backward_kernel(256  256   32   32      1      1      KeysAndValues    general bf16 fp16)

#             kind   width rows keys cache  emulated
decode_kernel(Decode 64    64   128  same   bf16)
decode_kernel(Decode 128   64   64   same   bf16 fp16)
decode_kernel(Decode 256   32   32   same   bf16 fp16)
decode_kernel(Decode 128   64   128  fp8    bf16)
decode_kernel(Decode 256   32   64   fp8    bf16 fp16)
decode_kernel(Wide   512   32   64   same   bf16)
decode_kernel(Wide   512   32   32   same   bf16 fp16)
decode_kernel(Wide   512   32   32   fp8    bf16 fp16)

#          Q, K width rows keys Q      K, V   weights
#                               stages stages
fp8_kernel(int8 64    128  128  1      2      rounded)
fp8_kernel(int8 128   128  96   1      2      rounded)
fp8_kernel(int8 256   128  64   1      2      rounded)
fp8_kernel(e4m3 64    128  128  1      2      rounded)
fp8_kernel(e4m3 128   128  128  1      2      rounded)
fp8_kernel(e4m3 256   128  64   1      2      rounded)
fp8_kernel(int8 64    128  64   1      2      repaired)
fp8_kernel(int8 128   128  64   1      2      repaired)
fp8_kernel(e4m3 64    128  64   1      2      repaired)
fp8_kernel(e4m3 128   128  64   1      2      repaired)
fp8_kernel(int8 64    128  128  1      2      custom)
fp8_kernel(int8 128   128  128  1      2      custom)
fp8_kernel(int8 256   128  64   1      2      custom)

# One sparse kernel takes every format and both operators.
#
#               type heads
any_keys_kernel(bf16 32)
any_keys_kernel(fp16 32)
