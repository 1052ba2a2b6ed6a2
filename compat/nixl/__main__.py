"""`python -m nixl --library-dir`."""

import argparse

from nixl._libraries import FOLDER

parser = argparse.ArgumentParser("python -m nixl", description="NIXL's APIs on Towline.")
parser.add_argument(
    "--library-dir",
    action="store_true",
    required=True,
    help="print the folder of libnixl.so and libnixl_capi.so, which has include/ and pkgconfig/",
)
parser.parse_args()
print(FOLDER)
