"""OpenMP's threads wait awake between operations only while the process has no more of them than cores.

Each of gloo's threads starts a team of its own at its first large copy. From then on, every operation would
have to wake the training team.
"""

from concurrent.futures import ThreadPoolExecutor

import torch


def keep_one_team(threads: int) -> None:
    """The calling thread computes with `threads`. Any that uses torch for the first time later computes alone."""
    torch.set_num_threads(threads)
    # A thread takes over the latest setting when it first asks, and keeps that.
    torch.get_num_threads()
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_num_threads, 1).result()
