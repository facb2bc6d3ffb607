import threading

from kindof.system.concurrency import iterate_latest, prefetch


def test_prefetch_buffer_is_bounded():
    produced = []

    def produce_numbers():
        for number in range(100):
            produced.append(number)
            yield number

    assert max(len(produced) - number for number in prefetch(produce_numbers())) <= 3


def test_iterate_latest_drops_items_instead_of_blocking_the_producer():
    first_consumed = threading.Event()
    all_produced = threading.Event()

    def produce_numbers():
        yield 0
        first_consumed.wait(30)
        yield from range(1, 100)
        all_produced.set()

    numbers = iterate_latest(produce_numbers(), 30)
    assert next(numbers) == 0
    first_consumed.set()
    all_produced.wait(30)
    assert list(numbers) == [99]
