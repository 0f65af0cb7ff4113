"""The Hopper operations that the attention kernels are built from.

Each is a small function with two bodies: PTX for the device, and a plain equivalent that JAX's CPU
interpreter runs and checks for races. The kernels themselves do not know which they get.
"""
