"""Drives the node's scheduler on a clock that the test sets."""

from hostler_common.config.settings import Limits
from hostler_node.scheduling.queues import Sender, Ticket
from hostler_node.scheduling.residents import Needs, State
from hostler_node.scheduling.scheduler import Scheduler


class Bench:
    """A scheduler whose effects are recorded, and happen when the test says."""

    def __init__(self, devices=(0,), **limits):
        self.now = 0.0
        self.started, self.stopped, self.woken = [], [], []
        self.scheduler = Scheduler(devices, Limits(**limits), self, lambda: self.now)

    def start(self, resident):
        self.started.append(resident.model)

    def stop(self, resident, *, evicted):
        self.stopped.append((resident.model, resident.leases))

    def wake(self, resident):
        self.woken.append(resident.model)

    def ask(self, name, size=0, takes_slot=True, key="", priority=0, may_evict=True, **needs):
        self.now += 0.001
        ticket = Ticket(name, Needs(name, **needs), size, takes_slot, Sender(key, priority, may_evict))
        self.scheduler.request(ticket)
        return ticket

    def in_state(self, state):
        return [resident for resident in self.scheduler.residents.values() if resident.state is state]

    def settle(self):
        while changing := self.in_state(State.STOPPING) + self.in_state(State.LOADING):
            resident = changing[0]
            (self.scheduler.loaded if resident.state is State.LOADING else self.scheduler.stopped)(resident)

    def serve(self, *tickets):
        """Ends each ticket once it is granted."""
        waiting = list(tickets)
        while waiting:
            self.settle()
            granted = next(ticket for ticket in waiting if ticket.resident)
            self.scheduler.finish(granted)
            waiting.remove(granted)

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.tick()
