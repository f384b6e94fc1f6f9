# Every instantiation of the forward and backward kernels. Each row is built for BF16 and FP16, one translation
# unit each. The emulator builds the types that the last column names.
#
#              head value rows keys Q      K, V   Q is read  scores  emulated
#              size size            stages stages from
forward_kernel(64   64    192  128  2      4      shared     plain   bf16)
forward_kernel(64   64    128  128  4      4      registers  plain   fp16)
forward_kernel(64   64    128  144  4      4      registers  plain   bf16)
forward_kernel(64   64    128  208  4      2      shared     plain   bf16)
forward_kernel(64   64    128  128  2      4      shared     general bf16 fp16)
forward_kernel(128  128   192  80   2      3      shared     plain   bf16)
forward_kernel(128  128   128  128  2      2      shared     plain   bf16 fp16)
forward_kernel(128  128   128  112  2      2      shared     general bf16)
forward_kernel(192  128   192  80   1      3      shared     plain   bf16)
forward_kernel(192  128   128  112  1      2      shared     general bf16)
forward_kernel(256  256   128  80   1      2      shared     plain   bf16)
forward_kernel(256  256   128  48   1      3      shared     general bf16 fp16)

#               head value rows columns row    column makes            scores  emulated
#               size size               stages stages
backward_kernel(64   64    192  80      2      4      Queries          plain   bf16)
backward_kernel(64   64    128  112     2      4      Queries          plain   fp16)
backward_kernel(64   64    128  128     2      4      KeysAndValues    plain   bf16)
backward_kernel(64   64    128  112     3      4      KeysAndValues    plain   fp16)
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
