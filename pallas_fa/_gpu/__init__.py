"""The PTX layer under all GPU kernels: wgmma, TMA, barriers and register operations.

Each operation has two bodies: PTX for the device, and a plain equivalent that JAX's CPU
interpreter runs and checks for races. The kernels themselves do not know which they get.
"""
