# Every instantiation of the attention kernels. Each row is built for BF16 and FP16. The emulator
# builds the types that the last column names. A custom row is a plain one that follows a custom
# mask, and takes a block mask only if its tiles divide the blocks.
#
#              head value rows keys Q      K, V   Q is read  K, V load scores  emulated
#              size size            stages stages from       by
forward_kernel(64   64    192  128  2      4      shared     tma       plain   bf16)
forward_kernel(64   64    128  128  4      4      registers  tma       plain   fp16)
forward_kernel(64   64    128  144  4      4      registers  tma       plain   bf16)
forward_kernel(64   64    128  208  4      2      shared     tma       plain   bf16)
forward_kernel(64   64    128  128  2      4      shared     tma       general bf16 fp16)
forward_kernel(128  128   192  80   2      3      shared     tma       plain   bf16)
forward_kernel(128  128   128  128  2      2      shared     tma       plain   bf16 fp16)
forward_kernel(128  128   128  112  2      2      shared     tma       general bf16)
forward_kernel(192  128   192  80   1      3      shared     tma       plain   bf16)
forward_kernel(192  128   128  112  1      2      shared     tma       general bf16)
forward_kernel(256  256   128  80   1      2      shared     tma       plain   bf16)
forward_kernel(256  256   128  48   1      3      shared     tma       general bf16 fp16)
forward_kernel(64   64    128  128  4      4      registers  tma       custom  bf16)
forward_kernel(128  128   192  80   2      3      shared     tma       custom  bf16)
forward_kernel(128  128   128  128  2      2      shared     tma       custom  bf16)
forward_kernel(64   64    192  96   2      4      shared     gather    plain   bf16)
forward_kernel(64   64    128  96   2      4      shared     gather    general bf16 fp16)
forward_kernel(128  128   192  80   2      3      shared     gather    plain   bf16)
forward_kernel(128  128   128  96   2      3      shared     gather    plain)
forward_kernel(128  128   128  96   2      3      shared     gather    general bf16)
forward_kernel(192  128   192  80   1      3      shared     gather    plain)
forward_kernel(256  256   128  80   1      2      shared     gather    plain   bf16)
forward_kernel(256  256   128  48   1      3      shared     gather    general bf16 fp16)

#               head value rows columns row    column makes            scores  emulated
#               size size               stages stages
backward_kernel(64   64    192  80      2      4      Queries          plain   bf16)
backward_kernel(64   64    128  112     2      4      Queries          plain   fp16)
backward_kernel(64   64    128  128     2      3      KeysAndValues    plain   bf16)
backward_kernel(64   64    128  112     3      3      KeysAndValues    plain   fp16)
backward_kernel(64   64    128  128     2      2      All              plain   bf16 fp16)
backward_kernel(64   64    128  96      2      4      Queries          general bf16 fp16)
backward_kernel(64   64    128  64      2      4      KeysAndValues    general bf16 fp16)
backward_kernel(128  128   192  64      1      4      Queries          plain   bf16)
backward_kernel(128  128   128  80      1      3      KeysAndValues    plain   bf16)
backward_kernel(128  128   128  64      1      3      All              plain   bf16)
backward_kernel(128  128   128  64      2      3      Queries          general bf16)
backward_kernel(128  128   128  32      2      4      KeysAndValues    general bf16)
backward_kernel(192  128   128  96      1      2      Queries          plain   bf16)
backward_kernel(192  128   128  48      1      4      KeysAndValues    plain   bf16)
backward_kernel(256  256   128  48      1      2      Queries          plain   bf16)
backward_kernel(256  256   64   64      1      2      KeysAndValues    plain   bf16)
backward_kernel(256  256   128  32      1      3      Queries          general bf16 fp16)
backward_kernel(256  256   128  32      1      3      Keys             general bf16 fp16)
backward_kernel(256  256   128  64      1      2      Values           general bf16 fp16)
backward_kernel(64   64    128  64      2      4      Queries          custom  bf16)
backward_kernel(64   64    128  128     2      3      KeysAndValues    custom  bf16)
backward_kernel(64   64    128  128     2      2      All              custom  bf16)
backward_kernel(128  128   128  64      2      3      Queries          custom  bf16)
backward_kernel(128  128   128  64      1      4      KeysAndValues    custom  bf16)
backward_kernel(128  128   128  64      1      3      All              custom  bf16)

#             kind   width rows keys cache  emulated
decode_kernel(Decode 64    128  256  same   bf16)
decode_kernel(Decode 128   128  128  same   bf16 fp16)
decode_kernel(Decode 256   64   64   same   bf16 fp16)
decode_kernel(Decode 128   128  256  fp8    bf16)
decode_kernel(Decode 256   64   128  fp8    bf16 fp16)
decode_kernel(Wide   512   64   64   same   bf16 fp16)
decode_kernel(Wide   512   64   64   fp8    bf16 fp16)

# The 8-bit kernels are built once each, for the emulator too: only their last step knows the output's
# type. fp8_attention takes those whose keys are its fp8_block_keys; FP8 inputs take any.
#
#          Q, K width rows keys Q      K, V   weights
#                               stages stages
fp8_kernel(int8 64    192  128  2      4      rounded)
fp8_kernel(int8 64    128  128  2      4      rounded)
fp8_kernel(int8 128   192  96   1      4      rounded)
fp8_kernel(int8 128   128  96   2      4      rounded)
fp8_kernel(int8 256   128  64   1      2      rounded)
fp8_kernel(e4m3 64    192  128  2      4      rounded)
fp8_kernel(e4m3 64    128  128  2      4      rounded)
fp8_kernel(e4m3 128   192  96   1      4      rounded)
fp8_kernel(e4m3 128   128  128  2      3      rounded)
fp8_kernel(e4m3 256   128  64   1      2      rounded)
fp8_kernel(int8 64    128  64   2      4      repaired)
fp8_kernel(int8 128   128  64   2      3      repaired)
fp8_kernel(e4m3 64    128  64   2      4      repaired)
fp8_kernel(e4m3 128   128  64   2      3      repaired)
fp8_kernel(int8 64    128  128  2      4      custom)
fp8_kernel(int8 128   128  128  2      3      custom)
fp8_kernel(int8 256   128  64   1      2      custom)

# A sparse kernel takes this many of a token's heads at once, and is built for the one type named.
#
#             type heads cache emulated
sparse_kernel(bf16 16    same  yes)
sparse_kernel(bf16 32    same  no)
sparse_kernel(bf16 64    same  yes)
sparse_kernel(fp16 32    same  yes)
sparse_kernel(fp16 64    same  no)
sparse_kernel(bf16 16    fp8   yes)
sparse_kernel(bf16 32    fp8   no)
sparse_kernel(bf16 64    fp8   yes)
sparse_kernel(bf16 128   fp8   yes)

# The sparse kernels again, for two segments of 512-wide keys. Here fp8 is the 584-byte format.
#
#               type heads cache emulated
segments_kernel(bf16 16    same  yes)
segments_kernel(bf16 32    same  no)
segments_kernel(bf16 64    same  yes)
segments_kernel(fp16 32    same  yes)
segments_kernel(fp16 64    same  no)
segments_kernel(bf16 16    fp8   yes)
segments_kernel(bf16 32    fp8   no)
segments_kernel(bf16 64    fp8   yes)
segments_kernel(bf16 128   fp8   yes)
