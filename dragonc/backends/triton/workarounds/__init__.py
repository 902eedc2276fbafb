"""Each module finds the kernels that would meet one fault of Triton or ptxas."""
