"""Run time of the thirty applications, beside XLA's. Usage: python -m benchmarks.wider"""

from benchmarks.applications import PROGRAMS
from benchmarks.overall import both_sides
from benchmarks.timing import print_ratios, steady_allocator

if __name__ == "__main__":
    steady_allocator()
    print_ratios(("xpujax", "XLA"), PROGRAMS, both_sides)
