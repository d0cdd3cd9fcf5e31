"""Short cuts that only a CPU takes. A GPU run uses none of them."""
