from concurrent.futures import ThreadPoolExecutor

import torch

from pipeline.training.threads import keep_one_team


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_only_the_training_thread_computes_in_a_team():
    def train():
        keep_one_team(3)
        return torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)

    before = torch.get_num_threads()
    try:
        assert in_a_new_thread(train) == (3, 1)
    finally:
        torch.set_num_threads(before)
