#include "forward.h"

#include "errors.h"
#include "runtime.h"

namespace attentile::binding {

Call plan_forward(const AttentionArguments& arguments) {
  return {arguments, describe_problem(arguments), attentile_attention_plan};
}

Tensor allocate_out(const Call& call) {
  return allocate(out_sizes(call.arguments()), call.value_format().dtype, call.problem().device);
}

Tensor run_forward(const Call& call, const Tensor& out) {
  const int32_t device = call.problem().device;
  RunScope scope(call);
  attentile_attention_tensors& tensors = scope.tensors();

  out.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  const Operand destination(out);
  const RowFormat format = call.value_format();
  const bool in_place = destination.has_format(format) && !scope.may_overlap_inputs(destination);
  const Operand written =
      in_place ? destination : Operand::allocate_rows(destination.sizes(), format, device);
  tensors.out = {written.data(), written.strides()};

  const bool return_lse = call.arguments().return_lse;
  Tensor lse = return_lse ? allocate(lse_sizes(call.arguments()), ScalarType::Float, device)
                          : allocate_absent(device);
  if (return_lse) tensors.lse = {lse.mutable_data_ptr(), lse_strides(lse)};

  const size_t bytes = attentile_attention_workspace_bytes(call.plan());
  const attentile_stream stream = current_stream(device);
  check(attentile_attention_run(call.plan(), &tensors, scope.allocate_workspace(bytes), bytes,
                                &stream));
  if (!in_place) destination.copy_from(written);
  return lse;
}

}  // namespace attentile::binding
