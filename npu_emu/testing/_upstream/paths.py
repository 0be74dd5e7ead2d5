"""The part of torch_npu's `PathManager` with which its tests make and remove their folders."""

from __future__ import annotations

import os
import shutil


class PathManager:
    @staticmethod
    def make_dir_safety(path: str) -> None:
        os.makedirs(path, mode=0o750, exist_ok=True)

    @staticmethod
    def remove_path_safety(path: str) -> None:
        if os.path.exists(path):
            shutil.rmtree(path)

    @staticmethod
    def check_directory_path_readable(path: str) -> None:
        if not os.path.exists(path):
            raise RuntimeError(f"The path does not exist: {path}")
