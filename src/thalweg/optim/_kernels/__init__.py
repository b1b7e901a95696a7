"""The passes over a gradient that make up an update on an accelerator, in torch and Triton."""
