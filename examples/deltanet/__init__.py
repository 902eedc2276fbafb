"""A gated DeltaNet language model on packed documents, with the kernels of dragonc or of fla."""
