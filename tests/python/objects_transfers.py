"""Whole objects in and out of a store."""

import numpy as np
from processes import PATIENCE

MIB = 1 << 20


def start_write(agent, store, key, data):
    return agent.write(agent.register(data), into=store.register(key, len(data), write=True))


def write(agent, store, key, data):
    start_write(agent, store, key, data).wait(PATIENCE)


def start_read(agent, store, key, into):
    return agent.read(store.register(key, len(into)), into=agent.register(into))


def read(agent, store, key, size):
    into = np.zeros(size, np.uint8)
    start_read(agent, store, key, into).wait(PATIENCE)
    return into


def round_trips(agent, store, key, data):
    write(agent, store, key, data)
    return np.array_equal(read(agent, store, key, len(data)), data)
