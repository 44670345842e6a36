"""Steady work from a few threads, for as long as a block runs."""

import threading
from contextlib import contextmanager
from itertools import count

from tests.support.processes import until


class Outcomes(list):
    def await_more(self, number=30):
        wanted = len(self) + number
        until(lambda: len(self) >= wanted, 60)


@contextmanager
def steady(*jobs):
    """Calls each job again and again with a new number, and collects what it returns or raises."""
    outcomes, numbers, done = Outcomes(), count(), threading.Event()

    def repeat(job):
        while not done.is_set():
            try:
                outcomes.append(job(next(numbers)))
            except Exception as error:
                outcomes.append(error)

    threads = [threading.Thread(target=repeat, args=(job,)) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        outcomes.await_more()
        yield outcomes
        outcomes.await_more()
    finally:
        done.set()
        for thread in threads:
            thread.join()
