"""What bad input raises where the package cannot translate it: in a graph, or a bare operator."""

# ValueError in older PyTorch versions, and RuntimeError in newer ones.
OPERATOR_REFUSAL = (ValueError, RuntimeError)
