"""The records that Python, the driver (driver.ll) and kernels share, all of 64-bit words."""

import enum


class Run(enum.IntEnum):
    """The state of one run of a program."""

    BASES = 0  # the address of each allocation
    STOP = 1  # a `Stop`
    LOG = 2  # signals: the fatal one first, then the others
    LOGGED = 3  # how many others were sent, kept or not
    POLL = 4  # `i64 poll(run)` gives STOP, having let Python handle its signals
    SCRATCH = 5  # each host thread's memory, one after another
    SCRATCH_BYTES = 6
    THREADS = 7
    VISITS = 8  # for each record of the commands: how often it was reached, then its loop counter
    HELD = 9  # the rank of the fault that waits for its launch to end, if any
    CHIP = 10  # the partition
    UNIT = 11  # the matrix unit that is being resumed, in a kernel with messages
    CALLER = 12  # the driver's own from here on
    PYTHON_STATE = 13
    POLLED_AT = 14
    WORDS = 15


class Stop(enum.IntEnum):
    RUNNING = 0
    FAULT = 1
    INTERRUPT = 2


class Opcode(enum.IntEnum):
    """The first word of a command's record; the comments give the others."""

    PAUSE = 0  # back to Python
    LAUNCH = 1  # where the function's address is, operands, clusters, whether to use several threads
    JUMP = 2  # record
    REPEAT = 3  # trips, the record after the loop
    SWITCH = (
        4  # base, offset, arms, whether the value is a byte: skips that many records, or all arms but one
    )


RECORD_WORDS = 5

# A signal is its site, cluster and core, then its values.
SIGNAL_WORDS = 32
SIGNAL_VALUES = SIGNAL_WORDS - 3
LOG_CAPACITY = 16384
# Two sites that belong to no kernel. The first one's values are the barrier that core 0 waits at and the
# one that this core does, counted from 1; 0 is the end. The second adds values to the signal before it.
DIVERGENT_BARRIER = 1 << 40
CONTINUED = DIVERGENT_BARRIER + 1
