"""The `torchao-npu` entry point, outside the package so that it runs before torchao loads."""

import logging


def main() -> int:
    # On import, torchao logs several lines about CUDA libraries that we do not use.
    logging.disable(logging.WARNING)
    try:
        from torchao_npu import cli
    except KeyboardInterrupt:
        return 130
    finally:
        logging.disable(logging.NOTSET)
    return cli.main()
