"""Ascend: its agreement with the reference, its speed, and the times that Huawei published."""
