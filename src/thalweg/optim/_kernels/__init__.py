"""The passes over a gradient that an update on a device is made of: in torch, and in Triton."""
