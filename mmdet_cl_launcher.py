"""The entry point of ``mmdet-cl``.

Importing ``mmdet_cl`` imports torch, which ``--help`` and ``split`` do not
need. So this module is outside the package, and switches that off first.
"""

import os


def main() -> int:
    """Run the command, and return its exit status."""
    os.environ['MMDET_CL_REGISTER'] = '0'
    from mmdet_cl import cli

    del os.environ['MMDET_CL_REGISTER']  # child processes register as usual
    return cli.main()
