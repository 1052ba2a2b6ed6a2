"""Mooncake's TransferEngine on Towline. Both ends must run Towline.

This is not Mooncake's package, and it has no module but `engine`.
"""
