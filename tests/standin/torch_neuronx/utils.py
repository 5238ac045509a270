import os


def get_platform_target():
    return os.environ.get("STANDIN_TARGET", "trn2")
